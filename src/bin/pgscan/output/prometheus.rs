//! Writes metrics in Prometheus's text format.
//!
//! Dashboards and alerts depend on the names of the metrics and labels, so never change them. A
//! condition is written as 0 or 1, and not left out when it is false, as Prometheus recommends.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::SystemTime;

use pgscan::{Report, Totals, Verification};

/// A file of metrics that is being written.
pub struct Metrics<'a> {
    /// The labels that every series has.
    common: String,
    out: &'a mut dyn Write,
}

impl<'a> Metrics<'a> {
    /// Writes the metrics about the copy as a whole. `command` is `report` or `verify`.
    pub fn start<T>(
        command: &str,
        report: &Report<T>,
        verification: Option<&Verification>,
        out: &'a mut dyn Write,
    ) -> io::Result<Self> {
        let cluster = report.cluster.as_ref();
        // With these labels, one collector can read the files of several clusters, and of both
        // commands.
        let identifier = cluster.map(|it| it.control.system_identifier.to_string());
        let mut common = format!("system_identifier=\"{}\"", identifier.unwrap_or_default());
        if command != "report" {
            common.push_str(&format!(",command=\"{command}\""));
        }
        let mut metrics = Self { common, out };
        let seconds = |time: SystemTime| {
            time.duration_since(SystemTime::UNIX_EPOCH).ok().map(|it| it.as_secs())
        };
        let recoverable = verification.and_then(|it| it.recoverable);
        for (name, help, value) in [
            (
                "report_timestamp_seconds",
                "Unix time at which this report was written.",
                seconds(SystemTime::now()),
            ),
            (
                "copy_timestamp_seconds",
                "Unix time at which the copy was taken.",
                cluster.and_then(|it| seconds(it.as_of)),
            ),
            (
                "copy_consistent",
                "1 if the cluster was shut down cleanly or its WAL was replayed, otherwise 0.",
                cluster.map(|it| it.trust.is_exact().into()),
            ),
            (
                "not_verified",
                "1 if evidence that the result needs is missing, otherwise 0.",
                Some(report.not_verified().next().is_some().into()),
            ),
            (
                "damaged_relations",
                "Number of relations and files that are damaged or unreadable.",
                Some(Totals::of(&report.rows).damaged),
            ),
            (
                "recoverable_from_timestamp_seconds",
                "Earliest Unix time to which the backup can be recovered.",
                recoverable.and_then(|it| seconds(it.from)),
            ),
            (
                "recoverable_to_timestamp_seconds",
                "Unix time of the last commit that a restore of the backup reaches.",
                recoverable.and_then(|it| seconds(it.to)),
            ),
        ] {
            metrics.single(name, help, value)?;
        }
        let results =
            verification.iter().flat_map(|it| it.checks.iter()).flat_map(|(check, status)| {
                ["passed", "failed", "not_checked"].map(|result| {
                    (
                        format!(",check=\"{check}\",result=\"{result}\""),
                        (status.name() == result).into(),
                    )
                })
            });
        metrics.gauge("check_result", "1 if the check had this result, otherwise 0.", results)?;
        Ok(metrics)
    }

    pub fn single(&mut self, name: &str, help: &str, value: Option<u64>) -> io::Result<()> {
        self.gauge(name, help, value.map(|value| ("", value)))
    }

    /// Each sample has its own labels, which begin with a comma, and its value.
    pub fn gauge(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (impl Display, u64)>,
    ) -> io::Result<()> {
        for (number, (labels, value)) in samples.into_iter().enumerate() {
            if number == 0 {
                writeln!(self.out, "# HELP pgscan_{name} {help}\n# TYPE pgscan_{name} gauge")?;
            }
            writeln!(self.out, "pgscan_{name}{{{}{labels}}} {value}", self.common)?;
        }
        Ok(())
    }
}

/// Escapes the value of a label.
pub fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}
