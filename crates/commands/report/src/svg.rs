//! Shapes in a frame with axes. Their colours come from the style sheet, by class.

pub const WIDTH: f64 = 560.0;
const LEFT: f64 = 52.0;
const RIGHT: f64 = 14.0;
const TOP: f64 = 18.0;
const BOTTOM: f64 = 42.0;

pub struct Chart {
    pub title: String,
    pub height: f64,
    pub paths: Vec<Path>,
    pub labels: Vec<Label>,
    /// The classes of its marks, and what each stands for.
    pub legend: Vec<(&'static str, String)>,
    /// The values at the right and at the top.
    ends: [f64; 2],
}

pub struct Path {
    pub class: &'static str,
    pub outline: String,
    /// Shown under the pointer.
    pub hint: String,
}

pub struct Label {
    pub at: [f64; 2],
    pub anchor: &'static str,
    pub class: &'static str,
    pub text: String,
}

/// Round values from 0 up to the first that is at least `most`.
pub fn ticks(most: f64, least_step: f64) -> Vec<f64> {
    let rough = (most / 5.0).max(least_step);
    let unit = 10f64.powf(rough.log10().floor());
    let step = [1.0, 2.0, 5.0]
        .map(|own| own * unit)
        .into_iter()
        .find(|own| *own >= rough)
        .unwrap_or(10.0 * unit);
    (0..=((most / step - 1e-9).ceil() as u32).clamp(1, 10))
        .map(|own| f64::from(own) * step)
        .collect()
}

/// A share on an axis.
pub fn tick_percent(share: f64) -> String {
    format!("{}%", (share * 1e6).round() / 1e4)
}

impl Chart {
    /// Both axes start at 0. The horizontal one goes up to `right`, and gets its ticks later.
    pub fn new(
        title: &str,
        across: &str,
        right: f64,
        ticks: &[f64],
        show: impl Fn(f64) -> String,
    ) -> Chart {
        let (height, top) = (230.0, ticks.last().copied().unwrap_or(1.0));
        let mut chart = Chart {
            title: title.into(),
            height,
            paths: Vec::new(),
            labels: Vec::new(),
            legend: Vec::new(),
            ends: [right, top],
        };
        for &tick in ticks {
            chart.line(if tick == 0.0 { "axis" } else { "grid" }, &[[0.0, tick], [right, tick]]);
            let [x, y] = chart.place([0.0, tick]);
            chart.labels.push(Label {
                at: [x - 7.0, y + 4.0],
                anchor: "end",
                class: "tick",
                text: show(tick),
            });
        }
        let at = [(LEFT + WIDTH - RIGHT) / 2.0, height - 5.0];
        chart.labels.push(Label { at, anchor: "middle", class: "name", text: across.into() });
        chart
    }

    fn place(&self, [x, y]: [f64; 2]) -> [f64; 2] {
        let [x, y] = [x / self.ends[0], y / self.ends[1]].map(|own| own.clamp(0.0, 1.0));
        [LEFT + x * (WIDTH - LEFT - RIGHT), TOP + (1.0 - y) * (self.height - TOP - BOTTOM)]
    }

    fn outline(&self, points: &[[f64; 2]]) -> String {
        let points =
            points.iter().map(|own| self.place(*own)).map(|[x, y]| format!("{x:.1} {y:.1}"));
        format!("M{}", points.collect::<Vec<_>>().join("L"))
    }

    pub fn tick(&mut self, x: f64, text: String) {
        let [x, y] = self.place([x, 0.0]);
        self.labels.push(Label { at: [x, y + 16.0], anchor: "middle", class: "tick", text });
    }

    /// Above the frame.
    pub fn cap(&mut self, x: f64, text: String) {
        let at = [self.place([x, 0.0])[0], TOP - 5.0];
        self.labels.push(Label { at, anchor: "middle", class: "small", text });
    }

    /// Below a point, and toward the middle.
    pub fn annotate(&mut self, point: [f64; 2], text: String) {
        let [x, y] = self.place(point);
        let (x, anchor) = if x > WIDTH / 2.0 { (x - 9.0, "end") } else { (x + 9.0, "start") };
        let y = if y > self.height / 2.0 { y - 10.0 } else { y + 24.0 };
        self.labels.push(Label { at: [x, y], anchor, class: "callout", text });
    }

    pub fn line(&mut self, class: &'static str, points: &[[f64; 2]]) {
        self.paths.push(Path { class, outline: self.outline(points), hint: String::new() });
    }

    pub fn bar(&mut self, class: &'static str, across: [f64; 2], value: f64, hint: String) {
        self.rectangle(class, across, [0.0, value], hint);
    }

    pub fn rectangle(
        &mut self,
        class: &'static str,
        [from, to]: [f64; 2],
        [low, high]: [f64; 2],
        hint: String,
    ) {
        let outline = self.outline(&[[from, low], [from, high], [to, high], [to, low]]) + "Z";
        self.paths.push(Path { class, outline, hint });
    }

    /// A circle, a square or a triangle, by `shape`, so that marks differ without colour too.
    pub fn mark(
        &mut self,
        class: &'static str,
        point: [f64; 2],
        shape: usize,
        size: f64,
        hint: String,
    ) {
        let ([x, y], whole) = (self.place(point), 2.0 * size);
        let (left, top) = (x - size, y - size);
        let outline = match shape {
            0 => format!(
                "M{left:.1} {y:.1}a{size} {size} 0 1 0 {whole} 0a{size} {size} 0 1 0 -{whole} 0Z"
            ),
            1 => format!("M{left:.1} {top:.1}h{whole}v{whole}h-{whole}Z"),
            _ => format!("M{x:.1} {top:.1}l{size} {whole}h-{whole}Z"),
        };
        self.paths.push(Path { class, outline, hint });
    }
}
