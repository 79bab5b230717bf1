//! What one round measures, and the tables that sum the rounds up.

/// One contender in one scenario, for one round. CPU and commands are for one decision.
pub struct Figures {
    pub decisions_a_second: f64,
    pub p50_millis: f64,
    pub p99_millis: f64,
    pub p999_millis: f64,
    pub server_micros: f64,
    pub redis_micros: f64,
    pub script_micros: f64,
    pub redis_commands: f64,
    pub commits: f64,
    pub server_megabytes: f64,
    pub redis_megabytes: f64,
}

/// One contender in one scenario.
pub struct Row {
    pub scenario: &'static str,
    pub service: String,
    pub rounds: Vec<Figures>,
}

struct Column {
    title: &'static str,
    decimals: usize,
    figure: fn(&Figures) -> f64,
}

const COLUMNS: [Column; 11] = [
    Column { title: "Decisions/s", decimals: 0, figure: |round| round.decisions_a_second },
    Column { title: "p50 ms", decimals: 2, figure: |round| round.p50_millis },
    Column { title: "p99 ms", decimals: 2, figure: |round| round.p99_millis },
    Column { title: "p99.9 ms", decimals: 2, figure: |round| round.p999_millis },
    Column { title: "Server µs", decimals: 1, figure: |round| round.server_micros },
    Column { title: "Redis µs", decimals: 2, figure: |round| round.redis_micros },
    Column { title: "Script µs", decimals: 2, figure: |round| round.script_micros },
    Column { title: "Redis commands", decimals: 4, figure: |round| round.redis_commands },
    Column { title: "Commits", decimals: 3, figure: |round| round.commits },
    Column { title: "Server MB", decimals: 0, figure: |round| round.server_megabytes },
    Column { title: "Redis MB", decimals: 0, figure: |round| round.redis_megabytes },
];

/// The titles of the columns that are also given as ratios.
const COMPARED: [&str; 5] = ["Decisions/s", "p50 ms", "Server µs", "Redis µs", "Script µs"];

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

pub fn print_medians<'a>(rows: impl Iterator<Item = &'a Row>) {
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

/// Divides the first of each pair by the second round by round, so that the machine's drift cancels
/// out. A cell has the median, and the lowest and highest in brackets.
pub fn print_ratios(pairs: &[(&Row, &Row)]) {
    println!("| Of | Over | {} |", COMPARED.join(" | "));
    println!("|---|---|{}", "--:|".repeat(COMPARED.len()));
    for (own, other) in pairs {
        let cell = |Column { figure, .. }: &Column| {
            let rounds = own.rounds.iter().zip(&other.rounds);
            let Spread { lowest, median, highest } =
                Spread::of(rounds.map(|(own, other)| figure(own) / figure(other)));
            match median.is_finite() {
                true => format!("{median:.2} ({lowest:.2} to {highest:.2})"),
                false => String::new(),
            }
        };
        let columns = COLUMNS.iter().filter(|column| COMPARED.contains(&column.title));
        let name = |row: &Row| format!("`{}` {}", row.scenario, row.service);
        let cells: Vec<_> = columns.map(cell).collect();
        println!("| {} | {} | {} |", name(own), name(other), cells.join(" | "));
    }
}
