//! Lets a listing read only the rows that its page needs, using one index for several filters.
//!
//! The index has three columns and then a time:
//!
//! 1. A hash of the domain, or of the domain and the owner. Texts could be too long for an index.
//! 2. A hash of the limit's name.
//! 3. A class, such as a charge's state or about how long a window is.
//!
//! Rows that agree in all three are a group. A listing steps through the index from one group to the
//! next, reads up to a page of each group that it wants, and merges them. So its cost depends on the
//! number of limits in the domain, and not on the number of rows.
//!
//! The time is indexed as `time + 0`, so that the planner cannot prefer an index on the time alone.

use crate::store::postgres::statement::Statement;

/// A subquery for the `name_hash` and `class` of each group that meets the condition `$scope`. If the
/// parameter `$2` is not null, it returns only the groups with that name.
macro_rules! groups {
    ($table:expr, $scope:expr, $class:expr) => {
        concat!(
            "(WITH RECURSIVE found (name_hash, class) AS (
                SELECT coalesce(hashtextextended($2, 0), '-9223372036854775808'), -1::bigint
                UNION ALL
                SELECT next.* FROM found, LATERAL (
                    SELECT hashtextextended(name, 0) AS name_hash, ",
            $class,
            " FROM ",
            $table,
            " WHERE ",
            $scope,
            " AND (hashtextextended(name, 0), ",
            $class,
            ") > (found.name_hash, found.class) ORDER BY 1, 2 LIMIT 1
                ) AS next
                WHERE $2 IS NULL OR next.name_hash = hashtextextended($2, 0)
            ) SELECT * FROM found WHERE class >= 0) AS groups"
        )
    };
}
pub(super) use groups;

/// Makes the rest of the transaction prefer index scans. Otherwise a table whose statistics are missing or
/// out of date could be read in full and sorted for every page.
pub fn by_index() -> Statement {
    Statement::new(
        "SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
            set_config('enable_sort', 'off', true)",
    )
}
