//! SQL with typed parameters.

use tokio_postgres::{
    Row,
    types::{ToSql, Type},
};

pub struct Statement {
    pub sql: &'static str,
    pub may_be_prepared: bool,
    parameters: Vec<(Box<dyn ToSql + Send + Sync>, Type)>,
}

pub trait Parameter: ToSql + Send + Sync + 'static {
    const TYPE: Type;
}

macro_rules! parameters {
    ($($rust:ty => $sql:ident,)*) => {
        $(impl Parameter for $rust { const TYPE: Type = Type::$sql; })*
    };
}

parameters! {
    bool => BOOL,
    i64 => INT8,
    Option<i64> => INT8,
    f64 => FLOAT8,
    String => TEXT,
    Option<String> => TEXT,
    Vec<u8> => BYTEA,
    Vec<i64> => INT8_ARRAY,
    Vec<Option<i64>> => INT8_ARRAY,
    Vec<Option<String>> => TEXT_ARRAY,
    Vec<Vec<u8>> => BYTEA_ARRAY,
    Vec<Option<Vec<u8>>> => BYTEA_ARRAY,
}

impl Statement {
    pub fn new(sql: &'static str) -> Self {
        Self { sql, may_be_prepared: false, parameters: Vec::new() }
    }

    /// A statement that a connection may plan once and keep. It must have no join, since a join that was
    /// planned for a small table can be very slow once the table has grown.
    pub fn prepared(sql: &'static str) -> Self {
        Self { may_be_prepared: true, ..Self::new(sql) }
    }

    /// Adds the next of `$1`, `$2` and so on.
    pub fn with<P: Parameter>(mut self, value: P) -> Self {
        self.parameters.push((Box::new(value), P::TYPE));
        self
    }

    /// Adds an array with one field of each row, for `unnest`.
    pub fn with_column<R, T>(self, rows: &[R], field: impl Fn(&R) -> T) -> Self
    where
        Vec<T>: Parameter,
    {
        self.with(rows.iter().map(field).collect::<Vec<_>>())
    }

    /// Adds three parameters, from which SQL slices an array for each row: `$1[unnest($2):unnest($3)]`.
    pub fn with_arrays(self, Arrays { numbers, starts, ends }: Arrays) -> Self {
        self.with(numbers).with(starts).with(ends)
    }

    pub fn parameters(&self) -> Vec<(&(dyn ToSql + Sync), Type)> {
        self.parameters.iter().map(|(value, sql_type)| (&**value as _, sql_type.clone())).collect()
    }
}

/// Converts to a `bigint`, saturating at `i64::MAX`, which as a time means "never".
pub fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

pub fn unsigned(row: &Row, column: &str) -> anyhow::Result<u64> {
    Ok(match row.try_get(column)? {
        i64::MAX => u64::MAX,
        number => number.max(0) as u64,
    })
}

pub fn key_of(row: &Row) -> anyhow::Result<[u8; 16]> {
    Ok(row.try_get::<_, &[u8]>("key")?.try_into()?)
}

/// Reads a `bigint[]` of counts and times. Returns `None` for a null.
pub fn numbers(row: &Row, column: &str) -> anyhow::Result<Option<Vec<u64>>> {
    let stored: Option<Vec<i64>> = row.try_get(column)?;
    Ok(stored.map(|stored| stored.into_iter().map(|number| number.max(0) as u64).collect()))
}

/// A `bigint[]` or a null for each of some rows. They are sent end to end, since `unnest` would flatten an
/// array of arrays.
#[derive(Default)]
pub struct Arrays {
    numbers: Vec<i64>,
    starts: Vec<Option<i64>>,
    ends: Vec<Option<i64>>,
}

impl Arrays {
    pub fn push(&mut self, array: Option<impl Iterator<Item = u64>>) {
        let start = array.is_some().then_some(self.numbers.len() as i64 + 1);
        self.numbers.extend(array.into_iter().flatten().map(signed));
        self.starts.push(start);
        self.ends.push(start.map(|_| self.numbers.len() as i64));
    }
}
