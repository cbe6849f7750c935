//! Draws charts as SVG shapes in a frame with axes. Their colours come from the style sheet, by
//! class.

pub const WIDTH: f64 = 560.0;
/// The margins around the frame, in pixels.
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
    /// The values at the right end and at the top of the axes.
    ends: [f64; 2],
}

pub struct Path {
    pub class: &'static str,
    pub outline: String,
    /// The text that is shown under the pointer.
    pub tooltip: String,
}

pub struct Label {
    pub at: [f64; 2],
    pub anchor: &'static str,
    pub class: &'static str,
    pub text: String,
}

/// The shape of a point. Series differ by it, so that they can be told apart without colour.
#[derive(Clone, Copy)]
pub enum Marker {
    Circle,
    Square,
    Triangle,
}

/// Round values from 0 up to the first that is at least `most`.
pub fn ticks(most: f64, least_step: f64) -> Vec<f64> {
    let rough = (most / 5.0).max(least_step);
    let unit = 10f64.powf(rough.log10().floor());
    let step = [1.0, 2.0, 5.0]
        .map(|factor| factor * unit)
        .into_iter()
        .find(|step| *step >= rough)
        .unwrap_or(10.0 * unit);
    (0..=((most / step - 1e-9).ceil() as u32).clamp(1, 10))
        .map(|index| f64::from(index) * step)
        .collect()
}

/// Formats a share as a label for an axis.
pub fn tick_percent(share: f64) -> String {
    format!("{}%", (share * 1e6).round() / 1e4)
}

impl Chart {
    /// Makes an empty chart whose axes both start at 0. The vertical axis has `ticks`, which `show`
    /// labels. The horizontal one goes up to `right`, and gets its ticks later.
    pub fn new(
        title: &str,
        x_axis: &str,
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
            let [x, y] = chart.to_pixels([0.0, tick]);
            chart.labels.push(Label {
                at: [x - 7.0, y + 4.0],
                anchor: "end",
                class: "tick",
                text: show(tick),
            });
        }
        let at = [(LEFT + WIDTH - RIGHT) / 2.0, height - 5.0];
        chart.labels.push(Label { at, anchor: "middle", class: "name", text: x_axis.into() });
        chart
    }

    /// Converts a point's values to pixels, clamped to the frame.
    fn to_pixels(&self, [x, y]: [f64; 2]) -> [f64; 2] {
        let [x, y] = [x / self.ends[0], y / self.ends[1]].map(|share| share.clamp(0.0, 1.0));
        [LEFT + x * (WIDTH - LEFT - RIGHT), TOP + (1.0 - y) * (self.height - TOP - BOTTOM)]
    }

    fn outline(&self, points: &[[f64; 2]]) -> String {
        let points = points
            .iter()
            .map(|point| self.to_pixels(*point))
            .map(|[x, y]| format!("{x:.1} {y:.1}"));
        format!("M{}", points.collect::<Vec<_>>().join("L"))
    }

    pub fn tick(&mut self, x: f64, text: String) {
        let [x, y] = self.to_pixels([x, 0.0]);
        self.labels.push(Label { at: [x, y + 16.0], anchor: "middle", class: "tick", text });
    }

    /// Puts a label above the frame.
    pub fn caption(&mut self, x: f64, text: String) {
        let at = [self.to_pixels([x, 0.0])[0], TOP - 5.0];
        self.labels.push(Label { at, anchor: "middle", class: "small", text });
    }

    /// Puts a label beside a point, toward the middle of the chart.
    pub fn annotate(&mut self, point: [f64; 2], text: String) {
        let [x, y] = self.to_pixels(point);
        let (x, anchor) = if x > WIDTH / 2.0 { (x - 9.0, "end") } else { (x + 9.0, "start") };
        let y = if y > self.height / 2.0 { y - 10.0 } else { y + 24.0 };
        self.labels.push(Label { at: [x, y], anchor, class: "callout", text });
    }

    pub fn line(&mut self, class: &'static str, points: &[[f64; 2]]) {
        self.paths.push(Path { class, outline: self.outline(points), tooltip: String::new() });
    }

    pub fn bar(&mut self, class: &'static str, x_axis: [f64; 2], value: f64, tooltip: String) {
        self.rectangle(class, x_axis, [0.0, value], tooltip);
    }

    pub fn rectangle(
        &mut self,
        class: &'static str,
        [from, to]: [f64; 2],
        [low, high]: [f64; 2],
        tooltip: String,
    ) {
        let outline = self.outline(&[[from, low], [from, high], [to, high], [to, low]]) + "Z";
        self.paths.push(Path { class, outline, tooltip });
    }

    /// Draws a point. `size` is half of its width, in pixels.
    pub fn mark(
        &mut self,
        class: &'static str,
        point: [f64; 2],
        shape: Marker,
        size: f64,
        tooltip: String,
    ) {
        let ([x, y], whole) = (self.to_pixels(point), 2.0 * size);
        let (left, top) = (x - size, y - size);
        let outline = match shape {
            Marker::Circle => format!(
                "M{left:.1} {y:.1}a{size} {size} 0 1 0 {whole} 0a{size} {size} 0 1 0 -{whole} 0Z"
            ),
            Marker::Square => format!("M{left:.1} {top:.1}h{whole}v{whole}h-{whole}Z"),
            Marker::Triangle => format!("M{x:.1} {top:.1}l{size} {whole}h-{whole}Z"),
        };
        self.paths.push(Path { class, outline, tooltip });
    }
}
