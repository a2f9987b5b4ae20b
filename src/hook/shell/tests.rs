use std::fs;

use super::*;

/// Each case is a script, then `=>`, then its paths. `*` marks a glob and `!` what only this work tree minds.
const CASES: &str = r#"
echo 1 > "src/x.rs" => src/x.rs
echo 1 >>'a b' 2>err &>all 2>&1 >&2 >/dev/null <in => a b, err, all
echo 1 >a\ b => a b
> empty => empty
cd src && echo 1 > x.rs => src/x.rs
cd src; cat a | sort > x; cd -; touch y => src/x, y
(cd src; touch a) > log; touch b => log, src/a, b
{ cd src; ls; } > log => log
cd src | cat; touch a => a
pushd src; touch a; popd; touch b => src/a, b
cd "$UNSET"; touch a; touch $OTHER/b =>
echo hi | tee -a one >/dev/null two => one, two
rm -rf -- -odd src/old => -odd, src/old
/bin/rm src/*.tmp 'star*' src/{a,b}.rs => *src/*.tmp, star*, src/a.rs, src/b.rs
mv src/a.{rs,bak}; cp b{.bak,}; rm "{c,d}" {e} => src/a.rs, src/a.bak, b, {c,d}, {e}
rm src/[ab].rs => *src/[ab].rs
[ -d build ] && cd build; touch a; [ -d src ] && cd src; touch b => a, src/b
if [ -d lib ]; then cd lib; else cd src; fi; rm a => src/a
cat <<E | git apply\n--- a/x\n+++ b/x\nE => x
cat > p <<E\n--- a/x\n+++ b/x\nE\ngit apply p; cat fix.diff | patch -p1 => p, x, src/p.rs
cd src; git checkout -- :/README; git checkout HEAD~1 -- . => README, src
find . -maxdepth 1 -name '*.o' -delete; ruby -rdigest -e 1 a; git stash --help => **.o
mv a b => a, b
mv a b src => a, src/a, b, src/b
cp -r ../x/a.rs src => src/a.rs
cp -t src a => src/a
ln -sf target link => link
install -m 644 a b => b
sed -i s/a/b/ one two => one, two
sed -i -e s/a/b/ -e p one => one
sed -Ei.bak 's/a > b/c/' one => one
sed -i '' s/a/b/ one => one
sed --in-place=.bak --expression=p one => one
perl -pi -e 's/a/b/' one => one
awk -i inplace '{print > "x"}' one => one
dd if=a of=b; truncate -s 0 c; sort -o d e; curl -sSLo f u => b, c, d, f
sudo -u me env A=1 timeout 5 nohup rm a => a
env -C src rm a; rm b => src/a, b
bash -lc 'cd src && rm a'; eval "rm b" => src/a, b
F=src/a; echo > "$F.bak"; rm ${F} "$PWD/c" => src/a.bak, src/a, c
export D=src; L="a b"; rm $L "$D/x $D" => a, b, src/x src
for f in a b; do sed -i p "$f"; done => a, b
for f in src/*.rs; do rm "$f"; done => *src/*.rs
if true; then rm a; else x=$(rm b); fi; echo "$(rm c)" <(rm d) => a, b, c, d
find src -name '*.o' -delete => *src/**/*.o
find src -name '*.rs' -exec sed -i p {} + => *src/**/*.rs
git checkout -- src/x.rs; git checkout main README; git checkout topic => src/x.rs, README
git -C src restore -s HEAD a; git restore --staged b => src/a
git rm a; git rm --cached b; git mv c d => a, c, d
git restore src; git stash; git stash pop; git clean -n => !src, !
cd src; git reset --hard; git stash push -m why a => !, src/a
git apply fix.diff; git apply --check fix.diff; patch -p1 < fix.diff => src/p.rs, src/p.rs
cat <<'E' > out\nrm a > b\nE => out
cat > out <<E && rm c\n$(rm a) > b\nE => out, c, a
cat <<E | tee out\ntext\nE => out
bash <<'E'\nrm a\nE => a
cd src && apply_patch <<'E'\n*** Begin Patch\n*** Delete File: a\n*** End Patch\nE => src/a
git commit -m "move a -> src/x.rs today" =>
echo 'rm a > b' # > c =>
cat a; grep -i x b; sed -n p c; perl -Mstrict -e 1 d; command -v rm e; find . -exec grep x {} + =>
[[ a > b ]]; (( 1 > 2 )); bus lock src/a.rs; git diff -- a; git stash list =>
echo "unclosed > a =>
"#;

#[test]
fn scripts_are_followed_to_what_they_write() {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path().canonicalize().unwrap();
    for name in ["src", ".git"] {
        fs::create_dir(root.join(name)).unwrap();
    }
    fs::write(root.join("README"), "").unwrap();
    fs::write(root.join("fix.diff"), "--- a/src/p.rs\n+++ b/src/p.rs\n").unwrap();
    let describe = |Intended { path, is_glob, care }: &Intended| {
        let mark = if *care == Care::SameTree {
            "!"
        } else if *is_glob {
            "*"
        } else {
            ""
        };
        format!("{mark}{}", path.strip_prefix(&root).unwrap().display())
    };
    let wrong: Vec<String> = CASES
        .trim()
        .lines()
        .filter_map(|case| {
            let (script, expected) = case.rsplit_once(" =>").unwrap();
            let found: Vec<String> =
                writes(&script.replace(r"\n", "\n"), &root).intended.iter().map(describe).collect();
            (found.join(", ") != expected.trim()).then(|| format!("{case}\n  found {found:?}"))
        })
        .collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_script_too_deep_or_long_to_follow_says_so() {
    let loops = "for a in 1 2 3 4 5 6 7 8; do x=$x$x; ".repeat(12) + &"done; ".repeat(12);
    for script in ["( ".repeat(5000) + "rm a" + &" )".repeat(5000), "x='eval $x'; eval $x".into(), loops] {
        assert!(writes(&script, Path::new("/")).is_partial);
    }
}
