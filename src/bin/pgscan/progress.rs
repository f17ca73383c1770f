//! The progress bar.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use pagefile::ScanOptions;

/// The bar appears only after this time, so that it does not flicker in short runs.
const DELAY: Duration = Duration::from_millis(300);
const TEMPLATE: &str =
    "{wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";

/// A progress bar that is shown on a terminal until it is dropped.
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
            // A new scan, or a new pass over an archive, has started.
            if done == 0 || shown.length().is_some_and(|length| length != total) {
                shown.reset();
            }
            shown.set_length(total);
            if shown.is_hidden() && began.elapsed() > DELAY {
                shown.set_draw_target(ProgressDrawTarget::stderr());
            }
            // Threads can report their progress out of order.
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
