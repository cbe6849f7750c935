//! Messages about a name that isn't known.

/// The known name that was most likely meant, or `None` if no name is similar enough.
pub fn closest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let unknown: String = unknown.chars().take(1000).flat_map(char::to_lowercase).collect();
    let rated = |name: &'a str| (strsim::jaro_winkler(&unknown, &name.to_lowercase()), name);
    let likely = known.into_iter().map(rated).filter(|(score, _)| *score > 0.8);
    likely.reduce(|best, next| if next.0 > best.0 { next } else { best }).map(|(_, name)| name)
}

/// The end of a message about an unknown name. It offers the closest known name, or else lists the
/// choices.
pub fn suggest(unknown: &str, known: &[impl AsRef<str>]) -> String {
    match closest(unknown, known.iter().map(AsRef::as_ref)) {
        Some(name) => format!("did you mean `{name}`?"),
        None if known.is_empty() => "there are none".to_owned(),
        None => format!("choose from {}", list(known)),
    }
}

/// The first few names, each in backticks, separated by commas.
pub fn list(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 20;
    let mut quoted = Vec::from_iter(names.iter().take(SHOWN).map(|n| format!("`{}`", n.as_ref())));
    quoted.extend((names.len() > SHOWN).then(|| format!("and {} more", names.len() - SHOWN)));
    quoted.join(", ")
}
