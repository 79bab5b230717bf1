//! Plots offered and admitted traffic: a panel for each policy, and for the first one's busiest tenants.

use super::{
    Outcome, Report,
    chart::{BLUE, Chart, GREY, Panel},
};
use crate::time::format_span;

const MOST_TENANTS: usize = 6;

pub fn draw(report: &Report) -> String {
    let timeline = &report.timeline;
    let highest = timeline.all_series().flatten().copied().fold(1, u64::max);
    let panel = |title, summary, highest, offered: &[u64], admitted: &[u64]| Panel {
        title,
        summary,
        highest,
        bars: vec![(offered.to_vec(), GREY), (admitted.to_vec(), BLUE)],
        lines: Vec::new(),
    };
    let of_policies = report.outcomes.iter().zip(&timeline.series).map(|(outcome, admitted)| {
        panel(outcome.name.clone(), summary(outcome), highest, &timeline.offered, admitted)
    });
    let of_tenants = report.outcomes[0].tenants.iter().filter_map(|tenant| {
        let [offered, admitted] = tenant.series?.map(|index| &timeline.series[index]);
        let summary =
            format!("weight {}: {} admitted of {}", tenant.weight, tenant.admitted, tenant.offered);
        let highest = offered.iter().copied().fold(1, u64::max);
        Some(panel(tenant.tenant.clone(), summary, highest, offered, admitted))
    });
    let chart = Chart {
        title: format!("Cost in each {}", format_span(timeline.bin_width)),
        legend: vec![(GREY, "offered"), (BLUE, "admitted")],
        bin_width: timeline.bin_width,
        panels: of_policies.chain(of_tenants.take(MOST_TENANTS)).collect(),
    };
    chart.draw()
}

fn summary(outcome: &Outcome) -> String {
    let burst = outcome.rules.iter().max_by_key(|rule| rule.worst_burst);
    let burst = burst.map(|rule| format!(", at worst {} in {}", rule.worst_burst, rule.per));
    format!("{} admitted, {} denied{}", outcome.admitted, outcome.denied, burst.unwrap_or_default())
}
