//! NumPy's `.npy` files. Opening reads only the header, so a file may be larger than memory.

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use warpguard_device::ElementType::{self, *};

/// Headers of plain arrays are a few hundred bytes at most.
const MAX_HEADER: u64 = 4096;

/// A `.npy` file whose header has been checked.
#[derive(Debug, Clone)]
pub struct Npy {
    pub path: PathBuf,
    pub ty: ElementType,
    /// The number of elements. A complex number counts as two.
    pub count: u64,
    data_start: u64,
    big_endian: bool,
}

impl Npy {
    pub fn open(path: &Path) -> io::Result<Npy> {
        let file = File::open(path)?;
        let mut start = Vec::new();
        (&file).take(MAX_HEADER).read_to_end(&mut start)?;
        let (header, data_start) = read_header(&start)?;

        let DType::Plain(dtype) = header.dtype() else { return Err(unsupported("records")) };
        let (ty, parts) = match (dtype.type_char(), dtype.size_field()) {
            (TypeChar::Bool | TypeChar::Uint, 1) => (U8, 1),
            // NumPy has no bfloat16, and saves that of ml_dtypes as two raw bytes.
            (TypeChar::Uint | TypeChar::RawData, 2) => (U16, 1),
            (TypeChar::Uint, 4) => (U32, 1),
            (TypeChar::Uint, 8) => (U64, 1),
            (TypeChar::Int, 1) => (I8, 1),
            (TypeChar::Int, 2) => (I16, 1),
            (TypeChar::Int, 4) => (I32, 1),
            (TypeChar::Int, 8) => (I64, 1),
            (TypeChar::Float, 2) => (F16, 1),
            (TypeChar::Float, 4) => (F32, 1),
            (TypeChar::Float, 8) => (F64, 1),
            (TypeChar::Complex, 8) => (F32, 2),
            (TypeChar::Complex, 16) => (F64, 2),
            _ => return Err(unsupported(&format!("elements of type `{dtype}`"))),
        };
        // Nothing tells which order the kernel wants, and the wrong one would go unnoticed.
        if header.order() == Order::Fortran && header.shape().iter().filter(|&&n| n > 1).count() > 1
        {
            return Err(io::Error::other(
                "it is in Fortran order; save `numpy.ascontiguousarray(a)` for a row-major kernel, \
                 or `numpy.ascontiguousarray(a.T)` for a column-major one",
            ));
        }

        let count = header.len().saturating_mul(parts);
        let wanted = count.saturating_mul(ty.size() as u64);
        let held = file.metadata()?.len().saturating_sub(data_start);
        if held != wanted {
            return Err(io::Error::other(format!(
                "its header promises {wanted} bytes of data, and it holds {held}; save it again"
            )));
        }
        let big_endian = dtype.endianness() == Endianness::Big;
        Ok(Npy { path: path.to_owned(), ty, count, data_start, big_endian })
    }

    /// Fills `bytes` with little-endian elements, from `offset` bytes into the data.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.data_start + offset))?;
        file.read_exact(bytes)?;
        if self.big_endian {
            bytes.chunks_exact_mut(self.ty.size()).for_each(<[u8]>::reverse);
        }
        Ok(())
    }
}

fn unsupported(what: &str) -> io::Error {
    io::Error::other(format!("it holds {what}; save integers or floats, as `a.astype('f4')` gives"))
}

/// The header at the start of a file, and its length.
fn read_header(start: &[u8]) -> io::Result<(NpyHeader, u64)> {
    let damaged = || io::Error::other("its header is damaged; save it again with `numpy.save`");
    let (prefix, len) = match *start {
        [0x93, b'N', b'U', b'M', b'P', b'Y', ref rest @ ..] => match *rest {
            [1, _, a, b, ..] => (10, u32::from_le_bytes([a, b, 0, 0])),
            [_, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d])),
            _ => return Err(damaged()),
        },
        [b'P', b'K', ..] => {
            return Err(io::Error::other("it is an archive; save each array with `numpy.save`"));
        }
        _ => return Err(io::Error::other("it is not a .npy file; make one with `numpy.save`")),
    };
    let header = start.get(..prefix + len as usize).ok_or_else(damaged)?;

    // `npyz` trusts the header: it recurses into brackets, and multiplies dimensions unchecked.
    let text = String::from_utf8_lossy(&header[prefix..]);
    if text.contains('[') {
        return Err(unsupported("records"));
    }
    let digits = text.split(|c: char| !c.is_ascii_digit()).filter(|word| !word.is_empty());
    let product =
        { digits }.try_fold(1u64, |all, n| all.checked_mul(n.parse::<u64>().ok()?.max(1)));
    if product.is_none() || text.matches(['(', '{']).count() > 2 {
        return Err(damaged());
    }
    let parsed = NpyHeader::from_reader(header).map_err(|_| match text.contains("'|O'") {
        true => unsupported("Python objects"),
        false => damaged(),
    })?;
    Ok((parsed, header.len() as u64))
}
