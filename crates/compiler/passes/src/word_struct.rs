//! Structures that the host and a kernel both read.
//!
//! The macro declares the Rust structure and the offsets that emitted code uses from one list, so
//! the two can't disagree. Each entry is a field's name and then its variant's, as in `fuel Fuel`.

/// Declares a structure of 64-bit words, and an enum that names them for the code generator.
macro_rules! word_struct {
    ($(#[$doc:meta])* $name:ident, $fields:ident { $($(#[$note:meta])* $field:ident $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        pub struct $name { $($(#[$note])* pub $field: u64,)* }

        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum $fields { $($variant,)* }

        impl $fields {
            pub const fn offset(self) -> u64 {
                self as u64 * 8
            }

            /// This word's address, in a structure that lies at `base`.
            #[allow(dead_code, reason = "some structures are only read as parameters")]
            pub fn at(self, base: impl Into<warpguard_ir::Base>) -> warpguard_ir::Address {
                warpguard_ir::at(base, self.offset() as i64)
            }
        }

        impl $name {
            pub const SIZE: usize = [$($fields::$variant),*].len() * 8;

            pub fn to_bytes(&self) -> Vec<u8> {
                let mut bytes = Vec::new();
                self.write(&mut bytes);
                bytes
            }

            /// Appends its bytes to `bytes`.
            pub fn write(&self, bytes: &mut Vec<u8>) {
                bytes.extend_from_slice([$(self.$field.to_le_bytes()),*].as_flattened());
            }

            pub fn from_bytes(bytes: &[u8; Self::SIZE]) -> Self {
                let words = bytes.as_chunks().0;
                Self { $($field: u64::from_le_bytes(words[$fields::$variant as usize]),)* }
            }
        }
    };
}
pub(crate) use word_struct;
