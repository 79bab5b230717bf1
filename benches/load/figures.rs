//! What one round measures, and the tables that sum the rounds up.

/// One contender in one scenario, for one round. CPU and commands are for one decision.
pub struct Figures {
    pub decisions_a_second: f64,
    pub p50_millis: f64,
    pub p99_millis: f64,
    pub p999_millis: f64,
    pub server_micros: f64,
    pub redis_micros: f64,
    pub redis_commands: f64,
    pub server_megabytes: f64,
}

/// One contender in one scenario.
pub struct Row {
    pub scenario: &'static str,
    pub service: &'static str,
    pub rounds: Vec<Figures>,
}

struct Column {
    title: &'static str,
    decimals: usize,
    figure: fn(&Figures) -> f64,
}

const COLUMNS: [Column; 8] = [
    Column { title: "Decisions/s", decimals: 0, figure: |round| round.decisions_a_second },
    Column { title: "p50 ms", decimals: 2, figure: |round| round.p50_millis },
    Column { title: "p99 ms", decimals: 2, figure: |round| round.p99_millis },
    Column { title: "p99.9 ms", decimals: 2, figure: |round| round.p999_millis },
    Column { title: "Server µs", decimals: 1, figure: |round| round.server_micros },
    Column { title: "Redis µs", decimals: 2, figure: |round| round.redis_micros },
    Column { title: "Redis commands", decimals: 4, figure: |round| round.redis_commands },
    Column { title: "Server MB", decimals: 0, figure: |round| round.server_megabytes },
];

struct Spread {
    lowest: f64,
    median: f64,
    highest: f64,
}

impl Spread {
    /// There must be at least one value.
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Self { lowest: values[0], median, highest: values[last] }
    }
}

pub fn print_medians(rows: &[Row]) {
    println!("| Scenario | Service | {} |", COLUMNS.map(|column| column.title).join(" | "));
    println!("|---|---|{}", "--:|".repeat(COLUMNS.len()));
    for row in rows {
        let cells = COLUMNS.map(|Column { decimals, figure, .. }| {
            // An empty sum is -0, and adding 0 drops its sign.
            format!("{:.decimals$}", Spread::of(row.rounds.iter().map(figure)).median + 0.0)
        });
        println!("| `{}` | {} | {} |", row.scenario, row.service, cells.join(" | "));
    }
}

/// Divides one service's rate by another's round by round, so that the machine's drift cancels out.
pub fn print_ratios(rows: &[Row], service: &str, baseline: &str) {
    println!("| Scenario | Decisions/s, {service} over {baseline}: median | Lowest | Highest |");
    println!("|---|--:|--:|--:|");
    for own in rows.iter().filter(|row| row.service == service) {
        let is_its_baseline = |row: &&Row| row.scenario == own.scenario && row.service == baseline;
        let Some(other) = rows.iter().find(is_its_baseline) else { continue };
        let rounds = own.rounds.iter().zip(&other.rounds);
        let ratios = rounds.map(|(own, other)| own.decisions_a_second / other.decisions_a_second);
        let Spread { lowest, median, highest } = Spread::of(ratios);
        println!("| `{}` | {median:.3} | {lowest:.3} | {highest:.3} |", own.scenario);
    }
}
