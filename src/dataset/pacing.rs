//! Leaving gaps in a stream of commits, for writers in other processes.
//!
//! A writer that must first load the head takes longer over a commit than one that made that head.
//! Against commits that follow one another without a gap, it would lose every race.

use std::time::{Duration, Instant};

/// A run of commits ends in a pause once it is this long, in commits and in time.
const RUN_COMMITS: u32 = 8;
const RUN_TIME: Duration = Duration::from_millis(250);
/// The pause, in multiples of the time that the run's quickest commit took.
const PAUSE_FACTOR: u32 = 4;
const MAX_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Pacing(Option<Run>);

/// Commits with no gap between them that another writer could have used.
struct Run {
    began: Instant,
    ended: Instant,
    commits: u32,
    quickest: Duration,
}

impl Run {
    fn pause(&self) -> Duration {
        (self.quickest * PAUSE_FACTOR).min(MAX_PAUSE)
    }
}

impl Pacing {
    pub fn committed(&mut self, began: Instant, ended: Instant) {
        let took = ended - began;
        let run = self.0.get_or_insert(Run { began, ended, commits: 0, quickest: took });
        run.ended = ended;
        run.commits += 1;
        run.quickest = run.quickest.min(took);
    }

    /// How long to wait before the next commit.
    pub fn pause_due(&mut self, now: Instant) -> Option<Duration> {
        let run = self.0.as_ref()?;
        let rest = run.pause().saturating_sub(now - run.ended);
        let is_long = run.commits >= RUN_COMMITS && run.ended - run.began >= RUN_TIME;
        if rest.is_zero() || is_long {
            self.0 = None;
        }
        Some(rest).filter(|rest| is_long && !rest.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pauses before each of 20 commits of 50 ms, with `gap` between them.
    fn pauses(gap: Duration) -> Vec<(u32, Duration)> {
        let mut pacing = Pacing::default();
        let mut now = Instant::now();
        let mut pauses = Vec::new();
        for commit in 0..20 {
            pauses.extend(pacing.pause_due(now).map(|pause| (commit, pause)));
            let ended = now + Duration::from_millis(50);
            pacing.committed(now, ended);
            now = ended + gap;
        }
        pauses
    }

    #[test]
    fn only_a_writer_that_leaves_no_gaps_is_paused() {
        let pause = Duration::from_millis(200);
        assert_eq!(pauses(Duration::ZERO), [(8, pause), (16, pause)]);
        assert_eq!(pauses(pause), []);
    }
}
