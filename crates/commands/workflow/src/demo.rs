//! The network that `warpguard demo` hardens.

use crate::out_folder::Owner;
use crate::output::{make_folder, replace};
use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};

/// The PTX names its source by this relative path, so the report finds the source lines there.
const FOLDER: &str = "examples/cifar10";
const FILES: [(&str, &[u8]); 3] = [
    ("workload.toml", include_bytes!("../../../../examples/cifar10/workload.toml")),
    ("cifar10.ptx", include_bytes!("../../../../examples/cifar10/cifar10.ptx")),
    ("cifar10.cu", include_bytes!("../../../../examples/cifar10/cifar10.cu")),
];

/// Writes the network's files below `out`, and returns the path of its workload. An existing file
/// that differs is never replaced.
pub fn unpack_demo(out: &Path) -> Result<PathBuf> {
    Owner::Harden.require(out)?;
    let folder = out.join(FOLDER);
    make_folder(&folder)?;
    for (name, bytes) in FILES {
        let path = folder.join(name);
        if !path.exists() {
            replace(&path, |draft| std::fs::write(draft, bytes))?;
        } else if std::fs::read(&path).map_err(Error::input(&path))? != bytes {
            return Err(Error::Input(format!(
                "{} is not the demo's own; choose another --out, or use your version with `warpguard harden`",
                path.display()
            )));
        }
    }
    Ok(folder.join(FILES[0].0))
}
