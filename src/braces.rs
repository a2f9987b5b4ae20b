//! `{a,b}`, as globs and shells write alternatives.

/// The first innermost group, as the text before it, inside it and after it.
pub fn first_group(text: &str) -> Option<(&str, &str, &str)> {
    text.match_indices('}').find_map(|(close, _)| {
        let open = text[..close].rfind('{')?;
        let inside = &text[open + 1..close];
        (inside.contains(',') && !inside.contains('}')).then(|| (&text[..open], inside, &text[close + 1..]))
    })
}

/// The alternatives, in order. If there are more than `limit`, the error has those found by then.
pub fn expand(text: &str, limit: usize) -> Result<Vec<String>, Vec<String>> {
    let (mut open, mut done) = (vec![text.to_owned()], Vec::new());
    while let Some(text) = open.pop() {
        match first_group(&text) {
            Some((before, inside, after)) => open.extend(inside.rsplit(',').map(|one| [before, one, after].concat())),
            None => done.push(text),
        }
        if open.len() + done.len() > limit {
            return Err(done);
        }
    }
    Ok(done)
}
