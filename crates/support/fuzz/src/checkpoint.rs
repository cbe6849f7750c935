//! Fuzzes verifying and restoring a checkpoint. An input is a line of manifest, a line of index,
//! the length of the table in pages as one byte, the table, and the pages.

use serde_json::{Value, json};
use std::fs;
use twox_hash::XxHash3_64;
use warpguard_store::{Error, Store, inspect};

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |folder: &str| {
        let read = |name| crate::sample(&format!("tests/samples/v1/checkpoints/{folder}/{name}"));
        let (manifest, data) = (read("manifest"), read("rank-0.data"));
        let (rest, trailer) = data.split_last_chunk::<24>().expect("it has a trailer");
        let len = |at: usize| u64::from_le_bytes(trailer.as_chunks().0[at]) as usize;
        let (rest, index) = rest.split_at(rest.len() - len(1));
        let (pages, table) = rest.split_at(rest.len() - len(0));
        let json = manifest.rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
        [json, b"\n", index, b"\n", &[(table.len() / 16) as u8], table, pages].concat()
    };
    let of_four = "fti/saved/local/node0/2026-12-25_17-18-22_17441/local/checkpoint-3";
    ["backup/checkpoint-1", "run/checkpoint-7", of_four].map(seed).into()
}

/// Builds the checkpoint's number, manifest and data file from an input, with correct hashes.
/// Returns `None` if the input lacks a part.
fn files(input: &[u8]) -> Option<(u64, String, Vec<u8>)> {
    let mut parts = input.splitn(3, |byte| *byte == b'\n');
    let (mut manifest, index): (Value, _) =
        (serde_json::from_slice(parts.next()?).ok()?, parts.next()?);
    let (&count, rest) = parts.next()?.split_first()?;
    let (table, pages) = rest.split_at_checked(16 * usize::from(count))?;
    let end = [table, index].concat();
    let trailer = [table.len() as u64, index.len() as u64, XxHash3_64::oneshot(&end)];
    let data = [pages, &end, trailer.map(u64::to_le_bytes).as_flattened()].concat();
    if let Some(sum) = manifest.pointer_mut("/ranks/0/data") {
        *sum = json!({"len": data.len(), "hash": XxHash3_64::oneshot(&data)});
    }
    let text = manifest.to_string();
    let text =
        format!("warpguard checkpoint {:016x}\n{text}", XxHash3_64::oneshot(text.as_bytes()));
    Some((manifest["number"].as_u64().unwrap_or(1), text, data))
}

pub fn check(input: &[u8]) -> bool {
    let Some((number, manifest, data)) = files(input) else { return false };
    let root = crate::folder();
    let folder = root.path().join(format!("checkpoint-{number}"));
    fs::create_dir(&folder)
        .and_then(|()| fs::write(folder.join("manifest"), manifest))
        .and_then(|()| fs::write(folder.join("rank-0.data"), data))
        .expect("room for the checkpoint");
    _ = inspect(&[root.path().to_owned()], true);
    let mut store = Store::alone(root.path());
    let Ok(Some(manifest)) = store.recover(|_| {}) else { return false };
    store.open(&manifest).is_ok_and(|image| {
        image
            .variables()
            .iter()
            .all(|variable| image.read(variable.id, |_, _| Ok::<_, Error>(())).is_ok())
    })
}
