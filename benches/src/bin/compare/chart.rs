//! Draws the throughput of gets as an SVG bar chart.

use std::fmt::Write;

use crate::row::{Name, Results};

const COLOURS: [&str; 4] = ["#d9480f", "#495057", "#868e96", "#ced4da"];
const GROUP_WIDTH: f64 = 170.0;
const BAR_WIDTH: f64 = 36.0;
const BASELINE: f64 = 270.0;
const TALLEST: f64 = 200.0;

/// `groups` has each number of callers with its results.
pub fn draw(groups: &[(usize, &Results)]) -> Result<String, std::fmt::Error> {
    let all = groups.iter().flat_map(|(_, results)| results.iter());
    let best = all
        .map(|(_, figures)| figures.keys_per_second)
        .fold(1.0, f64::max);
    let width = 40.0 + GROUP_WIDTH * groups.len() as f64;
    let mut svg = String::new();
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="304" font-family="sans-serif" font-size="12">"#
    )?;
    writeln!(svg, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
    writeln!(
        svg,
        r#"<text x="24" y="28" font-size="15" font-weight="bold">Thousands of 100-byte gets a second</text>"#
    )?;
    for name in Name::ALL {
        let (y, colour) = (46 + 18 * name as usize, COLOURS[name as usize]);
        writeln!(
            svg,
            r#"<rect x="24" y="{y}" width="12" height="12" fill="{colour}"/>"#
        )?;
        writeln!(
            svg,
            r#"<text x="42" y="{}">{}</text>"#,
            y + 10,
            name.label()
        )?;
    }
    for (index, (callers, results)) in groups.iter().enumerate() {
        let left = 30.0 + GROUP_WIDTH * index as f64;
        for (name, figures) in results.iter() {
            let (x, height) = (
                left + BAR_WIDTH * f64::from(*name as u8),
                TALLEST * figures.keys_per_second / best,
            );
            let (top, colour) = (BASELINE - height, COLOURS[*name as usize]);
            writeln!(
                svg,
                r#"<rect x="{x}" y="{top:.1}" width="{}" height="{height:.1}" fill="{colour}"/>"#,
                BAR_WIDTH - 3.0
            )?;
            label(
                &mut svg,
                x + BAR_WIDTH / 2.0 - 1.5,
                top - 4.0,
                format_args!("{:.0}", figures.keys_per_second / 1e3),
            )?;
        }
        let plural = if *callers == 1 { "" } else { "s" };
        label(
            &mut svg,
            left + BAR_WIDTH * 2.0,
            BASELINE + 20.0,
            format_args!("{callers} caller{plural}"),
        )?;
    }
    Ok(svg + "</svg>\n")
}

fn label(svg: &mut String, x: f64, y: f64, text: std::fmt::Arguments<'_>) -> std::fmt::Result {
    writeln!(
        svg,
        r#"<text x="{x:.1}" y="{y:.1}" text-anchor="middle">{text}</text>"#
    )
}
