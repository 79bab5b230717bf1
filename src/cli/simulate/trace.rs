//! Opens the files of a trace, and reports their rows that cannot be replayed.

use std::{
    collections::HashSet,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::Flags;
use crate::{
    cli::output::escape_controls,
    files,
    policy::PolicySet,
    simulate::{Arrival, Columns, Line, Reorder, TraceFile, Units, merge},
};

/// Past this many bad rows they are only counted.
const MAX_LISTED_ROWS: u64 = 100;
/// They are all open at once.
const MAX_FILES: usize = 1_000;

#[derive(Default)]
pub struct RowCounts {
    pub unreadable: u64,
    pub late: u64,
    /// Lines of a proxy's log that are not about a request.
    pub messages: u64,
    /// Rows that `--where` has left out.
    pub left_out: u64,
}

/// Reads the trace and passes its calls to `offer`, in order of time.
pub fn read(
    flags: &Flags,
    policies: (&PolicySet, Option<&PolicySet>),
    settles: bool,
    rows: &mut RowCounts,
    mut offer: impl FnMut(Arrival),
) -> Result<()> {
    let (files, progress) = open(&flags.trace)?;
    let whole = if let [only] = &files[..] { only.name.clone() } else { "the trace".to_owned() };
    let units = Units { time: flags.time_unit, duration: flags.duration_unit };
    let (specs, filters) = (flags.descriptor.clone(), flags.filters.clone());
    let columns = Columns::new(policies, flags.domain.clone(), specs, filters, units, settles)?;
    let (mut reorder, mut any_read) = (Reorder::default(), false);
    let columns = merge(files, flags.format, columns, |name, number, line| {
        let report = |count: &mut u64, cause: &str| {
            *count += 1;
            if *count <= MAX_LISTED_ROWS {
                progress.suspend(|| eprintln!("{name}:{number}: {}", escape_controls(cause)));
            }
        };
        match line {
            Line::Call(arrival) => {
                any_read = true;
                if !reorder.push(arrival) {
                    report(
                        &mut rows.late,
                        "too far out of order, so replayed late: sort the trace",
                    );
                }
                std::iter::from_fn(|| reorder.pop()).for_each(&mut offer);
            }
            Line::LeftOut => rows.left_out += 1,
            Line::Message => rows.messages += 1,
            Line::Unreadable(cause) => report(&mut rows.unreadable, &cause),
        }
    })?;
    if any_read || rows.left_out > 0 {
        columns.check_filters()?;
    }
    match (any_read, rows.unreadable) {
        (true, _) => columns.finish()?.iter().for_each(|warning| eprintln!("warning: {warning}")),
        (false, 0) if rows.left_out > 0 => {
            bail!("nothing was sent: --where leaves out every row of {whole}")
        }
        (false, 0) => bail!("nothing was sent: {whole} has no rows, or is empty"),
        (false, _) => bail!("nothing was sent: no row of {whole} can be read"),
    }
    reorder.into_rest().for_each(offer);
    Ok(())
}

/// Opens the files, or standard input if there are none. The progress bar shows only on a terminal.
fn open(paths: &[PathBuf]) -> Result<(Vec<TraceFile>, ProgressBar)> {
    ensure!(paths.len() <= MAX_FILES, "a trace has at most {MAX_FILES} files: join some with cat");
    let stdin = Path::new("-");
    let paths = if paths.is_empty() { &[stdin.to_owned()][..] } else { paths };
    let template = match paths.iter().any(|path| path == stdin) {
        true => "{spinner} {bytes} read",
        false => "{wide_bar} {percent}%, {eta} left",
    };
    let progress = ProgressBar::new(0).with_style(ProgressStyle::with_template(template)?);
    let (progress, mut seen) = (progress.with_finish(ProgressFinish::AndClear), HashSet::new());
    let open_one = |path: &PathBuf| {
        let name = path.display().to_string();
        let is_new = seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone()));
        ensure!(is_new, "{name} is given twice");
        if path == stdin {
            ensure!(!io::stdin().is_terminal(), "give a trace, or --scenario");
            return Ok(TraceFile {
                name: "stdin".into(),
                input: Box::new(progress.wrap_read(io::stdin())),
            });
        }
        let file = files::open(path)?;
        progress.inc_length(file.metadata()?.len());
        Ok(TraceFile { name, input: Box::new(progress.wrap_read(file)) })
    };
    Ok((paths.iter().map(open_one).collect::<Result<_>>()?, progress))
}
