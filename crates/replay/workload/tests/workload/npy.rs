//! Buffers from `.npy` files.

use crate::{Folder, assert_says};

fn npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

fn read(file: &[u8], keys: &str) -> Result<Vec<u8>, String> {
    let folder = Folder::new();
    folder.add("my data.npy", file);
    folder.contents(&format!("a = {{ file = 'my data.npy'{keys} }}"))
}

#[test]
fn plain_arrays_load_as_little_endian() {
    let data = [1, 2, 3, 4, 5, 6, 7, 8];
    for (descr, fortran, shape, keys, expected) in [
        ("'<i2'", "False", "(2, 2)", "", data),
        ("'>i2'", "False", "(2, 2)", "", [2, 1, 4, 3, 6, 5, 8, 7]),
        ("'>c8'", "False", "(1,)", ", dtype = 'f32'", [4, 3, 2, 1, 8, 7, 6, 5]),
        ("'<f8'", "False", "()", "", data),
        ("'|b1'", "True", "(8, 1)", ", shape = [2, 4]", data),
        ("'|V2'", "False", "(4,)", ", dtype = 'bf16'", data),
    ] {
        assert_eq!(
            read(&npy(descr, fortran, shape, &data), keys),
            Ok(expected.to_vec()),
            "{descr}"
        );
    }
}

#[test]
fn other_files_are_refused_with_a_remedy() {
    let huge = "(4294967296, 4294967296, 4294967296)";
    for (file, keys, words) in [
        (npy("'<i2'", "True", "(2, 2)", &[0; 8]), "", "ascontiguousarray"),
        (npy("'<f8'", "False", "(1,)", &[0; 8]), ", dtype = 'f32'", "holds f64"),
        (npy("'<f4'", "False", "(2,)", &[0; 8]), ", shape = 3", "has 2 elements"),
        (npy("'<f4'", "False", "(3,)", &[0; 8]), "", "promises 12 bytes"),
        (npy("'<f4'", "False", "(0,)", &[]), "", "is empty"),
        (npy("'<f4'", "False", huge, &[]), "", "damaged"),
        (npy("'<f4'", "False", &"(".repeat(3000), &[]), "", "damaged"),
        (npy("'<U1'", "False", "(2,)", &[0; 8]), "", "`<U1`"),
        (npy("'|O'", "False", "(1,)", &[0; 8]), "", "save integers or floats"),
        (npy("[('x', '<f4')]", "False", "(2,)", &[0; 8]), "", "records"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "", "damaged"),
        (b"PK\x03\x04".to_vec(), "", "archive"),
        (b"1,2,3\n".to_vec(), "", "not a .npy file"),
    ] {
        assert_says(read(&file, keys), "w.toml:3: ", words);
    }
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let whole = include_bytes!("../v1/input.npy");
    for len in 0..whole.len() {
        assert_says(read(&whole[..len], ""), "w.toml:3: ", "can't read my data.npy");
    }
}
