//! Turns draws into faults in data, and those into patches. Fault IDs depend on these formulas.

use super::{Region, Regions};
use warpguard_device::pages::mix;
use warpguard_error::{Error, Result};
use warpguard_fault::{
    Amount, Corruption, Damage, Elements, Fault, Group, Moment, Patcher, Place, Shape, Unit,
};
use warpguard_results::{Draw, Settings};

const WARP: u64 = 32;
/// The most elements in a run, and in each direction of a tile.
const LONGEST: u64 = 16;
/// Of 1,000 faults in instructions that change a kernel's output, how many leave each shape there.
/// `docs/benchmarks.md` has the campaigns.
const MIXED: [(Shape, u64); 4] =
    [(Shape::Element, 720), (Shape::Run, 60), (Shape::Warp, 50), (Shape::Tile, 170)];
/// No fault changes more patches than this.
const LARGEST: u64 = 2 * LONGEST * LONGEST;

/// The numbers that follow from one seed.
struct Random {
    seed: u64,
    taken: u64,
}

impl Random {
    fn next(&mut self) -> u64 {
        self.taken += 1;
        mix(self.taken, self.seed)
    }

    fn below(&mut self, end: u64) -> u64 {
        self.next() % end
    }

    /// How many chances of `rate` fail before one comes true.
    fn gap(&mut self, rate: f64) -> u64 {
        let uniform = ((self.next() >> 11) + 1) as f64 / (1u64 << 53) as f64;
        (uniform.ln() / (-rate).ln_1p()) as u64
    }
}

impl Regions {
    /// The fault of a draw. Its launch is that of the draw.
    pub fn place(&self, settings: &Settings, draw: &Draw) -> (Unit, Place) {
        let (group, rates) = (settings.group, &settings.bit_error_rates);
        let rate = draw
            .trial
            .checked_rem(rates.len() as u64)
            .map(|turn| Amount::Rate(rates[turn as usize]));
        if let Some(amount) = settings.faults.map(Amount::Count).or(rate) {
            let seed = mix(mix(0, settings.seed), draw.trial);
            return (Unit::Replica(0), Place::Several { group, amount, seed });
        }
        let copies = u64::from(self.copies(draw.launch));
        let (region, address) =
            self.element(self.of_launch(draw.launch).start + draw.site / copies);
        let random = &mut Random { seed: mix(2, draw.choices.into()), taken: 0 };
        let elements = self.spread(region, address, settings.shape, random);
        (Unit::Replica((draw.site % copies) as u32), Place::Data { group, elements })
    }

    /// The elements of a fault of this shape that has the one at `address`. They stay in the region.
    fn spread(&self, region: &Region, address: u64, shape: Shape, random: &mut Random) -> Elements {
        let (buffer, size) = (&self.buffers[region.buffer], u64::from(region.size));
        let index = (address - buffer.range.start) / size;
        // Without a shape, the buffer is taken for a square.
        let is_matrix = buffer.shape.len() > 1;
        let square = ((buffer.range.end - buffer.range.start) / size).isqrt().next_power_of_two();
        let row = buffer
            .shape
            .iter()
            .rev()
            .find(|extent| is_matrix && **extent > 1)
            .map_or(square, |row| *row);
        let (columns, rows, back) = match shape {
            Shape::Element => (1, 1, 0),
            Shape::Run => (2 + random.below(LONGEST - 1), 1, 0),
            Shape::Warp => (WARP, 1, index % WARP),
            Shape::Tile => {
                let columns =
                    (1 << random.below(LONGEST.ilog2() as u64 + 1)).min(row - index % row);
                (columns, 2 << random.below(LONGEST.ilog2().into()), 0)
            }
            Shape::Mixed => {
                let mut left = random.below(MIXED.iter().map(|(_, share)| share).sum());
                let is_drawn = |(_, share): &(Shape, u64)| {
                    left.checked_sub(*share).map(|rest| left = rest).is_none()
                };
                let (shape, _) = MIXED.into_iter().find(is_drawn).expect("it is below their sum");
                return self.spread(region, address, shape, random);
            }
        };
        let first = (address - back * size).max(region.range.start);
        let (room, pitch) = (region.range.end - first, u32::try_from(row * size).unwrap_or(0));
        let columns = (columns - back + (address - first) / size).min(room / size);
        let rows =
            (room - columns * size).checked_div(pitch.into()).map_or(1, |more| rows.min(more + 1));
        let pitch = if rows > 1 { pitch } else { 0 };
        Elements {
            address: first,
            size: region.size,
            columns: columns as u16,
            rows: rows as u16,
            pitch,
        }
    }

    /// Fails if a trial may have more patches than the device takes.
    pub fn require_room(&self, settings: &Settings) -> Result<()> {
        let each = if settings.shape.is_element() { 2 } else { LARGEST };
        let rate = settings.bit_error_rates.iter().map(|rate| f64::from(*rate)).fold(0.0, f64::max);
        let bits = |region: &Region| region.elements() * bits_at_risk(region, settings.bit);
        let flips = rate * self.regions.iter().map(bits).sum::<u64>() as f64;
        let most = Patcher::MOST as u64 / 2;
        if u64::from(settings.faults.unwrap_or(0)) * each + flips as u64 > most {
            return Err(Error::Input(format!(
                "a trial can change at most {most} words; lower --faults or --bit-error-rate, or choose fewer buffers"
            )));
        }
        Ok(())
    }

    /// What a fault in data does. Fails if it lies in no region.
    pub fn damage(&self, settings: &Settings, fault: &Fault) -> Result<Damage> {
        let mut damage = Damage::default();
        let mut add = |region: &Region, elements, corruption| {
            let is_after = settings.group == Group::Output;
            damage.add(Moment { launch: region.launch as u64, is_after }, elements, corruption);
            damage.has_other_data |= !region.is_float;
        };
        match fault.place {
            Place::Data { elements, .. } => {
                let region = self.holding(fault.launch as usize, elements.address);
                let region = region
                    .filter(|region| elements.end() <= region.range.end)
                    .ok_or_else(|| {
                        Error::Input(format!(
                            "{fault} is not a fault of this target, whose launch has no such data"
                        ))
                    })?;
                add(region, elements, fault.corruption);
            }
            Place::Several { amount: Amount::Count(count), seed, .. } => {
                let random = &mut Random { seed, taken: 0 };
                for _ in 0..count {
                    let (region, address) = self.element(random.below(self.total()));
                    let corruption = Corruption { draw: random.next() as u32, ..fault.corruption };
                    add(region, self.spread(region, address, settings.shape, random), corruption);
                }
            }
            Place::Several { amount: Amount::Rate(rate), seed, .. } => {
                let (random, rate) = (&mut Random { seed, taken: 0 }, f64::from(rate));
                let mut next = random.gap(rate);
                for region in &self.regions {
                    let bits = bits_at_risk(region, fault.corruption.bit);
                    while next < region.elements() * bits {
                        let address = region.range.start + next / bits * u64::from(region.size);
                        let bit = fault.corruption.bit.or(Some((next % bits) as u32));
                        add(
                            region,
                            Elements::one(address, region.size),
                            Corruption { bit, ..fault.corruption },
                        );
                        next = (next + 1).saturating_add(random.gap(rate));
                    }
                    next -= region.elements() * bits;
                }
            }
            Place::Thread { .. } | Place::Memory { .. } | Place::Lane { .. } => {}
        }
        Ok(damage.finish())
    }
}

/// How many bits of each element a bit error rate applies to.
fn bits_at_risk(region: &Region, only: Option<u32>) -> u64 {
    if only.is_some() { 1 } else { 8 * u64::from(region.size) }
}
