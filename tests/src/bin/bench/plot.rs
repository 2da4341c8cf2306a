//! The figures of `scale` against the number of Services, as SVG.

use anyhow::Result;
use plotters::{
    coord::{Shift, ranged1d::ValueFormatter},
    prelude::*,
};

use crate::{
    options::Part,
    report::{FLOOR, Figure, Measure, distinct, with_commas},
};

const PANEL: (u32, u32) = (440, 300);
const COLUMNS: usize = 2;
const FONT: &str = "sans-serif";

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// A panel for each measure, and one for the legend. `None` if there is nothing to draw.
pub fn draw(figures: &[Figure]) -> Result<Option<String>> {
    let figures: Vec<_> = figures.iter().filter(|figure| figure.part == Part::Scale && figure.median > 0.0).collect();
    if figures.is_empty() {
        return Ok(None);
    }
    let measures = distinct(figures.iter().map(|figure| figure.measure));
    let sizes = distinct(figures.iter().map(|figure| size(figure)));
    let rows = (measures.len() + 1).div_ceil(COLUMNS);
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (PANEL.0 * COLUMNS as u32, PANEL.1 * rows as u32));
        let page = page.into_drawing_area();
        page.fill(&WHITE)?;
        let areas = page.split_evenly((rows, COLUMNS));
        for (&measure, area) in measures.iter().zip(&areas) {
            let figures: Vec<_> = figures.iter().copied().filter(|figure| figure.measure == measure).collect();
            let (least, most) = bounds(figures.iter().map(|figure| figure.median));
            if measure.unit == Measure::RATIO {
                panel(area, &figures, &sizes, least.min(1.0) - 0.05..most.max(1.0) + 0.05)?;
            } else {
                let ticks = log_ticks(least, most);
                panel(area, &figures, &sizes, (ticks[0]..ticks[ticks.len() - 1]).log_scale().with_key_points(ticks))?;
            }
        }
        legend(&areas[measures.len()], &distinct(figures.iter().map(|figure| &*figure.subject)))?;
        page.present()?;
    }
    Ok(Some(svg))
}

fn size(figure: &Figure) -> f64 {
    figure.services.unwrap_or(1) as f64
}

fn bounds(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::MAX, f64::MIN), |(least, most), value| (least.min(value), most.max(value)))
}

/// Round numbers that enclose the values, closer together where these span little.
fn log_ticks(least: f64, most: f64) -> Vec<f64> {
    let steps: &[f64] = if most / least < 100.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
    let all: Vec<_> = (-12..=12).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power))).collect();
    let (first, last) = (all.partition_point(|&tick| tick < least), all.partition_point(|&tick| tick <= most));
    all[first - 1..=last].into()
}

/// Told apart with any colour vision.
fn colour(subject: &str) -> RGBColor {
    match subject {
        FLOOR => RGBColor(130, 130, 130),
        "shunt" => RGBColor(0, 114, 178),
        "shunt direct" => RGBColor(0, 158, 115),
        "kube-proxy nftables" => RGBColor(213, 94, 0),
        _ => RGBColor(204, 121, 167),
    }
}

fn panel<Y>(area: &Area, figures: &[&Figure], sizes: &[f64], values: Y) -> Result<()>
where
    Y: plotters::coord::ranged1d::AsRangedCoord<Value = f64>,
    Y::CoordDescType: ValueFormatter<f64>,
{
    let (measure, (fewest, most)) = (figures[0].measure, bounds(sizes.iter().copied()));
    let mut chart = ChartBuilder::on(area)
        .caption(measure.title, (FONT, 17))
        .margin(14)
        .x_label_area_size(40)
        .y_label_area_size(64)
        .build_cartesian_2d((fewest / 1.3..most * 1.3).log_scale().with_key_points(sizes.to_vec()), values)?;
    let number = |&value: &f64| match value {
        1000.0.. => with_commas(value.round() as i64),
        _ => ((value * 1e4).round() / 1e4).to_string(),
    };
    chart
        .configure_mesh()
        .x_desc("Services")
        .y_desc(measure.unit)
        .x_label_formatter(&number)
        .y_label_formatter(&number)
        .y_labels(7)
        .label_style((FONT, 14))
        .light_line_style(TRANSPARENT)
        .bold_line_style(RGBColor(225, 225, 225))
        .draw()?;
    for subject in distinct(figures.iter().map(|figure| &figure.subject)) {
        let own = figures.iter().filter(|figure| &figure.subject == subject);
        let style = colour(subject).filled().stroke_width(2);
        chart.draw_series(LineSeries::new(own.map(|figure| (size(figure), figure.median)), style).point_size(4))?;
    }
    Ok(())
}

fn legend(area: &Area, subjects: &[&str]) -> Result<()> {
    for (y, &subject) in (100..).step_by(28).zip(subjects) {
        area.draw(&Circle::new((120, y + 6), 6, colour(subject).filled()))?;
        area.draw(&Text::new(subject, (136, y), (FONT, 17)))?;
    }
    Ok(())
}
