//! The host's part of a kernel's `printf`. As in CUDA, the C library formats each conversion.

use std::ffi::c_int;

/// A field wider than this is cut, so that a corrupt width can't exhaust the memory.
pub const MAX_FIELD: usize = 1 << 16;

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
}

/// Writes through C's stream, to keep the order with what the program itself prints.
pub fn write_stdout(text: &[u8]) {
    if !text.is_empty() {
        // SAFETY: the buffer is valid, and the C library owns and locks the stream.
        unsafe {
            libc::fwrite(text.as_ptr().cast(), 1, text.len(), stdout);
            libc::fflush(stdout);
        }
    }
}

/// The arguments of one `printf` call, which are taken in order.
pub trait Arguments {
    type Error;

    /// Takes the next argument as a number of 4 or 8 bytes.
    fn take(&mut self, size: u64) -> Result<u64, Self::Error>;

    /// Takes the next argument as a string, and returns at most `limit` of its bytes, without the
    /// NUL.
    fn string(&mut self, limit: usize) -> Result<Vec<u8>, Self::Error>;
}

/// The text that `printf` prints for this template and these arguments.
pub fn format<A: Arguments>(mut template: &[u8], arguments: &mut A) -> Result<Vec<u8>, A::Error> {
    let mut text = Vec::new();
    while let Some(start) = template.iter().position(|byte| *byte == b'%') {
        text.extend(&template[..start]);
        template = &template[start..];
        let run = |from: usize, of: &[u8]| {
            from + template[from..].iter().take_while(|byte| of.contains(byte)).count()
        };
        let options = run(1, b"#0- +123456789.*");
        let end = run(options, b"hlzjt");
        let Some(&conversion) = template.get(end) else { break };
        match conversion {
            b'%' => text.push(b'%'),
            _ if b"cdiouxXpeEfFgGaAs".contains(&conversion) => {
                let (options, size) = template[..end].split_at(options);
                text.extend(convert(options, size, conversion, arguments)?);
            }
            _ => text.extend(&template[..=end]),
        }
        template = &template[end + 1..];
    }
    text.extend(template);
    Ok(text)
}

/// Formats one conversion. `options` runs from the `%` to the end of the precision, and `size` is
/// the length modifier.
fn convert<A: Arguments>(
    options: &[u8],
    size: &[u8],
    conversion: u8,
    arguments: &mut A,
) -> Result<Vec<u8>, A::Error> {
    let mut spec = Vec::new();
    for &byte in options {
        if byte != b'*' {
            spec.push(byte);
            continue;
        }
        let value = arguments.take(4)? as i32;
        // A negative precision counts as none.
        if value >= 0 || spec.pop_if(|last| *last == b'.').is_none() {
            spec.extend(value.clamp(-(MAX_FIELD as i32), MAX_FIELD as i32).to_string().bytes());
        }
    }
    let precision = spec
        .iter()
        .position(|byte| *byte == b'.')
        .map(|dot| String::from_utf8_lossy(&spec[dot + 1..]).parse().unwrap_or(0));
    let integer = b"diouxX".contains(&conversion);
    let long = size.iter().any(|byte| *byte != b'h');
    if integer {
        spec.extend(if long { b"ll" } else { &size[..size.len().min(2)] });
    }
    spec.extend([conversion, 0]);
    let mut field = Vec::<u8>::with_capacity(MAX_FIELD);
    let (to, spec) = (field.as_mut_ptr().cast(), spec.as_ptr().cast());
    // SAFETY: the specification has one conversion, with no `*`, `$` or `n`, and the argument has
    // the type that it calls for. `snprintf` initialises the bytes that are kept.
    unsafe {
        let len = match conversion {
            b's' => {
                let mut text = arguments.string(precision.unwrap_or(MAX_FIELD))?;
                text.push(0);
                libc::snprintf(to, MAX_FIELD, spec, text.as_ptr())
            }
            b'p' => libc::snprintf(to, MAX_FIELD, spec, arguments.take(8)? as *const u8),
            _ if integer && long => libc::snprintf(to, MAX_FIELD, spec, arguments.take(8)?),
            _ if integer || conversion == b'c' => {
                libc::snprintf(to, MAX_FIELD, spec, arguments.take(4)? as c_int)
            }
            _ => libc::snprintf(to, MAX_FIELD, spec, f64::from_bits(arguments.take(8)?)),
        };
        field.set_len((len.max(0) as usize).min(MAX_FIELD - 1));
    }
    Ok(field)
}
