//! Tests of shadow limits and `--shadow`, on memory and Redis.

use crate::limiter::{
    Settings,
    testing::{Rig, SETTINGS},
};

#[tokio::test]
async fn a_shadow_limit_is_counted_but_denies_nothing() {
    let shadow = "{ algorithm: fixed_window, limit: 1, per: 1h, shadow_mode: true }";
    let live = "{ algorithm: fixed_window, limit: 3, per: 1h }";
    for (rules, call) in [
        (format!("- {{ key: a, rate_limits: [{shadow}, {live}] }}"), "a"),
        (
            format!("- {{ key: a, rate_limit: {shadow} }}\n- {{ key: b, rate_limit: {live} }}"),
            "a b",
        ),
    ] {
        let rig = Rig::start(&rules).await;
        assert_eq!(rig.admitted(call, 3).await, 3);
        assert_eq!(rig.decisions("a", "shadow_denied"), Some(2.0));
        assert_eq!(rig.admitted(call, 1).await, 0);
    }
}

#[tokio::test]
async fn the_shadow_flag_counts_as_usual_and_denies_nothing() {
    let rules = "- { key: k, rate_limit: { algorithm: sliding_log, limit: 1, per: 1h } }";
    let rig = Rig::start_with(rules, Settings { shadow: true, ..SETTINGS }).await;
    assert_eq!(rig.admitted("k", 3).await, 3);
    assert_eq!(
        [rig.decisions("k", "allowed"), rig.decisions("k", "shadow_denied")],
        [1.0, 2.0].map(Some)
    );
}
