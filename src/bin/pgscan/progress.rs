//! The progress bar.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use pagefile::ScanOptions;

/// A bar that is gone again at once only flickers.
const DELAY: Duration = Duration::from_millis(300);
const TEMPLATE: &str =
    "{wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";

/// Shows on a terminal, until it is dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn attach(options: ScanOptions) -> (Self, ScanOptions) {
        let bar = ProgressBar::hidden();
        if !io::stderr().is_terminal() || crate::messages::is_quiet() {
            return (Self(bar), options);
        }
        bar.set_style(ProgressStyle::with_template(TEMPLATE).expect("the template is valid"));
        let (shown, began) = (bar.clone(), Instant::now());
        let options = options.progress(move |done, total| {
            // Another scan, or another pass over an archive, has begun.
            if done == 0 || shown.length().is_some_and(|length| length != total) {
                shown.reset();
            }
            shown.set_length(total);
            if shown.is_hidden() && began.elapsed() > DELAY {
                shown.set_draw_target(ProgressDrawTarget::stderr());
            }
            // Threads may report out of turn.
            shown.set_position(done.max(shown.position()));
        });
        (Self(bar), options)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
