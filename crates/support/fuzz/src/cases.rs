//! Fuzzes the readers of a test suite's cases. The first byte of an input chooses the format.

use std::sync::LazyLock;
use warpguard_ctest::{CaseFile, Format, Interface, Sources};
use warpguard_testkit::root;

const FORMATS: [Format; 4] = [Format::JsonLines, Format::Csv, Format::Partecl, Format::Records(3)];

static SHAPES: LazyLock<Interface> = LazyLock::new(|| {
    let path = |name: &str| root().join("tests/suites").join(name);
    let sources = Sources { files: vec![path("shapes.c")], ..Sources::default() };
    Interface::read(&path("shapes.config"), &sources, crate::folder().path()).expect("it is right")
});

pub fn seeds() -> Vec<Vec<u8>> {
    let json = r#"{"id": "a", "args": ["3", 4], "stdin_hex": "00ff", "stdout": "7\n", "exit": 0}
{"ID": 2, "stdin": "x", "stdout_hex": "37", "results": {}}
"#;
    let csv = "id,args,stdin,stdout_hex,exit\na,3 '4 5' #6,\"x\ny\",37,0\n,,,,\n";
    let excel = "\u{feff}A title\r\nID;arg1;arg3;stdout\r\n1;\"a;b\";c;\"7\r\n\"\r\n";
    let partecl = crate::sample("tests/suites/shapes.tests");
    let texts = [
        (0, json.as_bytes()),
        (1, csv.as_bytes()),
        (1, excel.as_bytes()),
        (2, &partecl),
        (3, b"abcdef"),
    ];
    texts.map(|(format, text)| [&[format][..], text].concat()).into()
}

pub fn check(input: &[u8]) -> bool {
    let Some((&choice, text)) = input.split_first() else { return false };
    let format = FORMATS[usize::from(choice) % FORMATS.len()];
    let interface = (format == Format::Partecl).then(|| &*SHAPES);
    // ParTeCL's cases name files, and those outside our folder are not ours to open.
    if interface.is_some() && text.contains(&b'/') {
        return false;
    }
    crate::with_file(text, |path| CaseFile { path: path.into(), format }.count(interface).is_ok())
}
