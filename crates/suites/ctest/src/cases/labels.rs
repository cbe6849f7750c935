//! Tells a user's label from a misspelling of one of warpguard's columns or keys.
//!
//! A misspelt expectation that was accepted as a label would never be checked.

use super::Problem;

/// Words that make a name sound like input or an expectation, and the name that was likely meant.
const SYNONYMS: [(&str, &str); 5] = [
    (
        "stdout",
        "stdout stderr output outputs out expect expects expected want wanted exp golden gold answer answers oracle response",
    ),
    ("exit", "exit exitcode exitstatus return returns returncode retcode retval ret rc"),
    ("stdin", "stdin input inputs"),
    ("args", "arg args argv argument arguments param params parameters"),
    ("results", "result results"),
];

/// Refuses a name that is not among `known`, if it looks like one of them.
pub(super) fn check(noun: &str, name: &str, known: &[&str]) -> Result<(), Problem> {
    let words = words(name);
    let joined = words.concat();
    let is_misspelt = |ours: &&str| {
        let ours = ours
            .split('.')
            .next()
            .unwrap_or_default()
            .replace(|letter: char| !letter.is_alphabetic(), "");
        let allowed = if ours.len() > 5 { 2 } else { usize::from(ours.len() > 2) };
        strsim::osa_distance(&joined, &ours) <= allowed && joined.get(..1) == ours.get(..1)
            || ours.len() > 4 && strsim::osa_distance(&joined, &ours) <= 1
    };
    let synonym = SYNONYMS.iter().find(|(_, all)| {
        all.split(' ').any(|word| word == joined || words.iter().any(|part| part == word))
    });
    // These are suspect only alone: `code_owner` is a label.
    let synonym = synonym.or(match joined.as_str() {
        "code" => Some(&SYNONYMS[1]),
        "in" => Some(&SYNONYMS[2]),
        _ => None,
    });
    let meant = match (known.iter().copied().find(is_misspelt), synonym) {
        (Some(ours), _) => ours,
        (None, Some((ours, _))) => {
            warpguard_input::closest(ours, known.iter().copied()).unwrap_or(ours)
        }
        (None, None) => return Ok(()),
    };
    Err(format!(
        "there is no {noun} `{name:.80}`; did you mean `{meant}`? If it is only a label, give it a name that is less like ours"
    ))
}

/// The runs of letters, in lower case. A capital after a small letter starts a new one.
fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut last) = (String::new(), ' ');
    for letter in name.chars().take(200) {
        spaced.extend((last.is_lowercase() && letter.is_uppercase()).then_some(' '));
        spaced.push(if letter.is_alphabetic() { letter } else { ' ' });
        last = letter;
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}

#[cfg(test)]
mod tests {
    use super::check;

    const KNOWN: [&str; 6] = ["id", "args", "stdin", "stdout", "exit", "result.NAME"];

    #[test]
    fn near_misses_are_refused_and_labels_are_not() {
        for (name, meant) in [
            ("stdotu", "stdout"),
            ("Std Out", "stdout"),
            ("tdout", "stdout"),
            ("expectedOutput", "stdout"),
            ("exit_code", "exit"),
            ("eixt", "exit"),
            ("code", "exit"),
            ("golden", "stdout"),
            ("arg0", "args"),
            ("reslt", "result.NAME"),
            ("results.sum", "result.NAME"),
        ] {
            let problem = check("column", name, &KNOWN).expect_err(name);
            assert!(problem.contains(&format!("mean `{meant}`")), "{problem}");
        }
        for name in [
            "requirement",
            "requirement_id",
            "status",
            "tags",
            "text",
            "ASIL",
            "description",
            "author",
            "step",
            "code_owner",
        ] {
            assert_eq!(check("column", name, &KNOWN), Ok(()));
        }
    }
}
