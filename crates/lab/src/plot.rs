//! Line plots, as SVG.

use std::error::Error;

use plotters::prelude::*;

/// The palette of Okabe and Ito, whose colours differ for colour-blind readers too.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

/// Lines that share a pair of axes. The y axis starts at zero.
#[derive(Debug)]
pub struct Plot {
    pub(crate) title: String,
    labels: [&'static str; 2],
    doubling: bool,
    lines: Vec<(String, Vec<(f64, f64)>)>,
}

impl Plot {
    /// Returns an empty plot.
    pub fn new(title: impl Into<String>, x_label: &'static str, y_label: &'static str) -> Self {
        Self { title: title.into(), labels: [x_label, y_label], doubling: false, lines: Vec::new() }
    }

    /// Makes the x axis logarithmic, and marks the points.
    #[must_use]
    pub fn doubling(self) -> Self {
        Self { doubling: true, ..self }
    }

    /// Adds a line.
    pub fn line(&mut self, name: impl Into<String>, points: impl IntoIterator<Item = (f64, f64)>) {
        let place = |(x, y): (f64, f64)| (if self.doubling { x.log2() } else { x }, y);
        self.lines.push((name.into(), points.into_iter().map(place).collect()));
    }

    /// Returns the SVG, or `None` if there are no lines.
    pub(crate) fn svg(&self) -> Option<String> {
        let mut svg = String::new();
        (!self.lines.is_empty()).then(|| self.draw(&mut svg).expect("cannot draw the plot"))?;
        Some(svg)
    }

    fn draw(&self, svg: &mut String) -> Result<(), Box<dyn Error>> {
        let points = self.lines.iter().flat_map(|(_, points)| points);
        let (right, top) =
            points.fold((0f64, 0f64), |(right, top), (x, y)| (right.max(*x), top.max(*y)));
        let root = SVGBackend::with_string(svg, (960, 480)).into_drawing_area();
        root.fill(&WHITE)?;
        let (area, legend) = root.split_horizontally(740);
        let mut chart = ChartBuilder::on(&area)
            .caption(&self.title, ("sans-serif", 20))
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..right, 0.0..top * 1.05)?;
        let x_text = |&x: &f64| match self.doubling {
            true if x.fract() == 0.0 => x.exp2().to_string(),
            true => String::new(),
            false => format!("{}", (x * 1000.0).round() / 1000.0),
        };
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 15))
            .x_desc(self.labels[0])
            .y_desc(self.labels[1])
            .x_label_formatter(&x_text)
            .y_label_formatter(&|y| format!("{y:.0}"))
            .draw()?;
        for (((name, points), colour), y) in
            self.lines.iter().zip(COLOURS.iter().cycle()).zip((56..).step_by(24))
        {
            let style = colour.filled().stroke_width(2);
            let line = LineSeries::new(points.iter().copied(), style);
            chart.draw_series(line.point_size(if self.doubling { 3 } else { 0 }))?;
            legend.draw(&PathElement::new([(0, y + 6), (20, y + 6)], style))?;
            legend.draw(&Text::new(name.as_str(), (28, y), ("sans-serif", 15)))?;
        }
        Ok(root.present()?)
    }
}
