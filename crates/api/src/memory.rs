//! Buffers, and the values that kernels are given.

use crate::Pod;
use std::marker::PhantomData;

/// Device memory of one [`Context`](crate::Context), which holds it until it is freed or dropped.
#[derive(Debug)]
pub struct Buffer<T> {
    pub(crate) context: u64,
    address: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<T> Buffer<T> {
    pub(crate) fn new(context: u64, address: u64, len: usize) -> Buffer<T> {
        Buffer { context, address, len, element: PhantomData }
    }

    /// The pointer that kernels use. It may be stored in structures and in other buffers, and each
    /// replica reaches its own copy through it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// One parameter of a launch: `(&buffer).into()`, or `Argument::value(2.0f32)`.
#[derive(Debug, Clone)]
pub struct Argument {
    pub(crate) bytes: Vec<u8>,
    pub(crate) context: Option<u64>,
}

impl Argument {
    /// A number or a structure, with the size that the kernel declares.
    pub fn value<T: Pod>(value: T) -> Argument {
        Argument { bytes: bytemuck::bytes_of(&value).to_vec(), context: None }
    }
}

impl<T> From<&Buffer<T>> for Argument {
    fn from(buffer: &Buffer<T>) -> Argument {
        Argument { context: Some(buffer.context), ..Argument::value(buffer.address) }
    }
}
