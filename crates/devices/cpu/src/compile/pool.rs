//! A program's constant pool. Each constant is stored for all 32 lanes, so that it is read like a
//! register.

use crate::machine::LANES;
use crate::program::{Class, Row, Slot, Uniform, set_constant};
use std::collections::HashMap;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Value(u64),
    Lanes([u32; LANES]),
    Uniform(Uniform),
}

pub struct Pool {
    rows: Vec<Row>,
    slots: HashMap<(Class, Key), Slot>,
    uniforms: Vec<(Slot, Uniform)>,
}

impl Default for Pool {
    fn default() -> Pool {
        let mut pool = Pool { rows: Vec::new(), slots: HashMap::new(), uniforms: Vec::new() };
        assert_eq!(pool.value(Class::Word, 0), Slot::ZERO);
        pool
    }
}

impl Pool {
    /// A constant with the same value in every lane.
    pub fn value(&mut self, class: Class, value: u64) -> Slot {
        self.intern(class, Key::Value(value))
    }

    /// A constant with a value for each lane.
    pub fn lanes(&mut self, values: [u32; LANES]) -> Slot {
        self.intern(Class::Word, Key::Lanes(values))
    }

    /// A constant whose value each launch sets.
    pub fn uniform(&mut self, class: Class, uniform: Uniform) -> Slot {
        self.intern(class, Key::Uniform(uniform))
    }

    fn intern(&mut self, class: Class, key: Key) -> Slot {
        *self.slots.entry((class, key)).or_insert_with_key(|(_, key)| {
            let slot = Slot::constant(size_of_val(&self.rows[..]) as u32, class);
            let rows = (class.bytes() as usize).div_ceil(size_of::<Row>());
            self.rows.resize(self.rows.len() + rows, Row([0; LANES]));
            match *key {
                Key::Value(value) => set_constant(&mut self.rows, slot, |_| value),
                Key::Lanes(values) => set_constant(&mut self.rows, slot, |l| values[l].into()),
                Key::Uniform(uniform) => self.uniforms.push((slot, uniform)),
            }
            slot
        })
    }

    pub fn finish(self) -> (Vec<Row>, Vec<(Slot, Uniform)>) {
        (self.rows, self.uniforms)
    }
}
