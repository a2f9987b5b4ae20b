//! What the common programs write, going by their arguments.

use std::fs;

use super::options::{Arguments, Valued};
use super::{Given, Shell, Word};
use crate::api::Care;
use crate::hook::patch;

impl Shell {
    pub(super) fn program(&mut self, words: &[Word], given: &Given) {
        if let Some((name, arguments)) = words.split_first() {
            self.within_limits(|shell| shell.named(name.base_name(), arguments, given));
        }
    }

    fn named(&mut self, name: &str, words: &[Word], given: &Given) {
        let split = |valued| Valued(valued).split(words);
        match name {
            "cd" | "pushd" | "popd" => match split("").operands.first() {
                None if name == "cd" => self.change_directory(&self.variable("HOME")),
                Some(dir) if dir.text != "-" => self.change_directory(dir),
                _ => self.scope.cwd = self.scope.earlier_dirs.pop().flatten(),
            },
            "cat" => match given.output.as_ref() {
                Some(file) => self.written.extend(self.path(file).zip(given.text.clone())),
                None => self.piped = Given { file: words.first().cloned(), ..given.clone() },
            },
            _ if words.iter().any(|word| word.text == "--help") => {}
            "tee" | "rm" | "unlink" => self.write_all(&split("").operands),
            "touch" => self.write_all(&split("d r t date reference").operands),
            "truncate" | "shred" => self.write_all(&split("s r n size reference iterations").operands),
            "dd" => self.write_all(
                &words
                    .iter()
                    .filter_map(|word| Some(word.with_text(word.text.strip_prefix("of=")?)))
                    .collect::<Vec<_>>(),
            ),
            "sort" | "curl" => split("o output").values("o output").for_each(|file| self.write(file)),
            "wget" => split("O output-document").values("O output-document").for_each(|file| self.write(file)),
            "mv" => self.copy(&split("t S target-directory suffix"), true),
            "cp" | "ln" => self.copy(&split("t S target-directory suffix"), false),
            "install" if !split("").has("d directory") => {
                self.copy(&split("t m o g target-directory mode owner group"), false)
            }
            "sed" | "gsed" => self.in_place(split("e f l i? expression file"), "e f expression file"),
            "perl" | "ruby" => self.in_place(split("e E I r M? m? i? x? F?"), "e E"),
            "awk" | "gawk" if words.iter().any(|word| word.text == "inplace") => {
                self.in_place(split("i f v F e include file assign source"), "f e file source");
            }
            "patch" => self.patch(&split("p i d o strip input directory output"), given),
            "apply_patch" | "applypatch" => {
                let patch = given.text.as_ref().or(words.first().map(|word| &word.text));
                self.scope.cwd.iter().zip(patch).for_each(|(cwd, patch)| self.writes.add_patch(cwd, patch));
            }
            "find" => self.find(words),
            "git" => self.apart(|shell| shell.git(words, given)),
            "eval" => self.run(&words.iter().map(|word| word.text.as_str()).collect::<Vec<_>>().join(" ")),
            "sh" | "bash" | "zsh" | "dash" | "ksh" => {
                let arguments = Valued("o O").leading(words);
                let script = match arguments.operands.first() {
                    Some(script) => arguments.has("c").then_some(&script.text),
                    None => given.text.as_ref(),
                };
                script.into_iter().for_each(|script| self.apart(|shell| shell.run(script)));
            }
            "command" if Valued("").leading(words).has("v V") => {}
            "command" | "builtin" | "exec" | "nohup" | "time" | "setsid" | "busybox" => {
                self.wrapped(Valued(""), words, 0, given)
            }
            "sudo" | "doas" | "env" => self.wrapped(Valued("u g C D user group unset chdir"), words, 0, given),
            "nice" | "stdbuf" | "xargs" => self.wrapped(Valued("n i o e I P L d a"), words, 0, given),
            "timeout" => self.wrapped(Valued("s k signal kill-after"), words, 1, given),
            _ => {}
        }
    }

    /// For a program that runs the command after its first `own` operands.
    fn wrapped(&mut self, valued: Valued, words: &[Word], own: usize, given: &Given) {
        let arguments = valued.leading(words);
        let command: Vec<Word> =
            arguments.operands.iter().skip(own).skip_while(|word| word.text.contains('=')).cloned().collect();
        match arguments.values("C D chdir").last() {
            Some(dir) => self.apart(|shell| {
                shell.change_directory(dir);
                shell.program(&command, given);
            }),
            None => self.program(&command, given),
        }
    }

    fn write_all(&mut self, files: &[Word]) {
        files.iter().for_each(|file| self.write(file));
    }

    pub(super) fn copy(&mut self, arguments: &Arguments, moves: bool) {
        let named = arguments.values("t target-directory").last();
        let Some((destination, sources)) =
            named.map(|dir| (dir, &arguments.operands[..])).or(arguments.operands.split_last())
        else {
            return;
        };
        let is_into = named.is_some()
            || sources.len() > 1
            || (self.is_directory(destination) && !arguments.has("T no-target-directory"));
        for source in sources {
            if moves {
                self.write(source);
            }
            let inside = source.with_text(format!("{}/{}", destination.text, source.base_name()));
            self.write(if is_into { &inside } else { destination });
        }
    }

    /// The first operand is the script, unless one of `script_options` gives it.
    fn in_place(&mut self, mut arguments: Arguments, script_options: &str) {
        if arguments.has("i in-place include") {
            // BSD's sed takes its backup suffix as a word of its own.
            arguments.operands.retain(|word| !word.text.is_empty());
            self.write_all(arguments.operands.get(usize::from(!arguments.has(script_options))..).unwrap_or_default());
        }
    }

    fn patch(&mut self, arguments: &Arguments, given: &Given) {
        match arguments.values("o output").chain(arguments.operands.first()).next() {
            _ if arguments.has("dry-run") => {}
            Some(file) => self.write(file),
            None => self.apply_diff(arguments, arguments.values("i input").last(), given),
        }
    }

    pub(super) fn apply_diff(&mut self, arguments: &Arguments, file: Option<&Word>, given: &Given) {
        let file = file.filter(|file| file.text != "-").or(given.file.as_ref()).and_then(|file| self.path(file));
        let written = file.as_ref().and_then(|file| self.written.get(file)).map(|text| text.clone().into_bytes());
        let diff = written.or_else(|| fs::read(file.filter(|file| file.is_file())?).ok());
        let diff = diff.as_deref().map(String::from_utf8_lossy).or(given.text.as_deref().map(Into::into));
        let strip = arguments.values("p strip").last().and_then(|strip| strip.text.parse::<u8>().ok()).unwrap_or(1);
        let dir = arguments.values("d directory").last().map_or(".", |dir| &dir.text);
        for path in patch::files_of_diff(&diff.unwrap_or_default(), strip.into()) {
            self.write(&Word::literal(format!("{dir}/{path}")));
        }
    }

    /// What it would find is taken to be all that has the name, under each starting point.
    fn find(&mut self, words: &[Word]) {
        let (starts, tests) =
            words.split_at(words.iter().take_while(|word| !word.text.starts_with(['-', '(', '!'])).count());
        let after =
            |names: [&'static str; 2]| (1..tests.len()).filter(move |at| names.contains(&tests[at - 1].text.as_str()));
        let names: Vec<&str> = after(["-name", "-iname"]).map(|at| tests[at].text.as_str()).collect();
        let between = if after(["-maxdepth"; 2]).any(|at| tests[at].text == "1") { "" } else { "**/" };
        let here = [Word::literal(".")];
        for start in if starts.is_empty() { &here } else { starts } {
            let named =
                names.iter().map(|name| Word { text: format!("{}/{between}{name}", start.text), is_glob: true });
            for found in named.chain(names.is_empty().then(|| start.clone())) {
                if tests.iter().any(|word| word.text == "-delete") {
                    self.intend(&found, Care::Check);
                }
                for at in after(["-exec", "-execdir"]) {
                    let command = tests[at..].iter().take_while(|word| word.text != ";" && word.text != "+");
                    let command: Vec<Word> =
                        command.map(|word| if word.text == "{}" { &found } else { word }).cloned().collect();
                    self.program(&command, &Given::default());
                }
            }
        }
    }
}
