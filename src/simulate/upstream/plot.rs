//! Plots goodput, latency and the limit, for the adaptive run beside the fixed one.

use super::{Bin, Report, median_latency};
use crate::{
    simulate::chart::{BLUE, Chart, GREY, ORANGE, Panel},
    time::{MILLISECOND, format_span},
};

pub fn draw(report: &Report) -> String {
    let [adaptive, fixed] = &report.runs;
    let panel = |title: String, summary: &str, backdrop: Vec<u64>, figure: &dyn Fn(&Bin) -> u64| {
        let line = |bins: &[Bin]| bins.iter().map(figure).collect::<Vec<_>>();
        let lines = vec![(line(&fixed.bins), ORANGE), (line(&adaptive.bins), BLUE)];
        let figures = lines.iter().flat_map(|(line, _)| line).chain(&backdrop);
        let highest = figures.copied().fold(1, u64::max);
        Panel { title, summary: summary.to_owned(), highest, bars: vec![(backdrop, GREY)], lines }
    };
    let capacity = adaptive.bins.iter().map(|bin| bin.capacity).collect();
    let target = vec![(report.target_seconds * 1e3) as u64; adaptive.bins.len()];
    let width = format_span(report.bin_width);
    let panels = vec![
        panel(
            format!("Goodput: calls answered within {width}, in each {width}"),
            "grey: capacity",
            capacity,
            &|bin| bin.goodput(report.bin_width),
        ),
        panel("Median latency, ms".into(), "grey: the target", target, &|bin| {
            median_latency(std::slice::from_ref(bin)) / MILLISECOND
        }),
        panel("Limit".into(), "", Vec::new(), &|bin| bin.limit),
    ];
    let chart = Chart {
        title: "A service at three times overload, whose capacity halves and returns".to_owned(),
        legend: vec![(BLUE, "adaptive"), (ORANGE, "fixed")],
        bin_width: report.bin_width,
        panels,
    };
    chart.draw()
}
