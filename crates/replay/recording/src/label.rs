//! The names that a program gives to its launches and its memory. The field names are the stored format.

use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::str::FromStr;
use warpguard_device::ElementType;

/// How the text of an NVTX mark starts if it is meant for warpguard.
pub const MARK_PREFIX: &str = "warpguard ";

/// A name. It changes nothing on the device.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Label {
    /// The NVTX ranges in which the next launches lie, from the outermost to the innermost.
    Ranges(Vec<String>),
    /// The launches so far have only prepared the work that is to be studied.
    Start,
    /// The host launches nothing more, whatever it has read.
    End,
    /// This memory has a name from now on, until it is freed or gets another.
    Buffer(NamedBuffer),
    /// This memory is the result of the latest launch.
    Output(NamedBuffer),
}

/// An array in the program's memory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedBuffer {
    pub name: String,
    pub address: u64,
    pub dtype: ElementType,
    /// Its extents, in the order in which they lie in memory. The last is the length of a row.
    pub shape: Vec<u64>,
}

impl NamedBuffer {
    /// Its addresses. They end at `u64::MAX` if the shape is too large.
    pub fn range(&self) -> Range<u64> {
        let len = self.shape.iter().fold(self.dtype.size() as u64, |len, n| len.saturating_mul(*n));
        self.address..self.address.saturating_add(len)
    }
}

/// Reads the text of a mark that follows [`MARK_PREFIX`].
impl FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Label, String> {
        let words: Vec<&str> = text.trim().splitn(5, ' ').collect();
        let (kind, address, dtype, shape, name) = match words[..] {
            ["start"] => return Ok(Label::Start),
            ["end"] => return Ok(Label::End),
            [kind @ ("buffer" | "output"), address, dtype, shape, name] => {
                (kind, address, dtype, shape, name)
            }
            _ => {
                return Err(
                    "write `start`, `end`, or `buffer` or `output` with ADDRESS TYPE SHAPE NAME"
                        .into(),
                );
            }
        };
        let hexadecimal = address.strip_prefix("0x").and_then(|n| u64::from_str_radix(n, 16).ok());
        let extents: Result<_, _> = shape.split('x').map(str::parse).collect();
        let buffer = NamedBuffer {
            name: name.into(),
            address: hexadecimal
                .ok_or_else(|| format!("`{address}` is no address such as 0x1f00"))?,
            dtype: dtype.parse()?,
            shape: extents.map_err(|_| format!("`{shape}` is no shape such as 64x1000"))?,
        };
        Ok(if kind == "buffer" { Label::Buffer(buffer) } else { Label::Output(buffer) })
    }
}
