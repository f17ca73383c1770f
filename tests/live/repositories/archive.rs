//! Damages the WAL archives of pgBackRest and Barman, and lets a real restore judge how far the
//! backup can then be recovered.
//!
//! The history has three timelines. The first goes on after the second has forked from it, as when
//! a copy is promoted while the original still runs. The third begins with an ordinary failover.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fastrand::Rng;
use pgscan::{CheckStatus, Input, Job, Selection, Status, Verification, VerifyOptions, Warning};
use testkit::hot_backup::walk;
use testkit::{Copied, process};

use super::{ArchivingServer, barman, pgbackrest};

const MAJOR: u32 = pgbackrest::MAJOR;
/// About half a segment, so that records cross from one segment into the next.
const WORK: &str = "
    INSERT INTO orders (state, note) SELECT n, 'tick' FROM generate_series(1, 300) n;
    SELECT pg_logical_emit_message(true, '', repeat(md5(random()::text), 14000));";

/// One tool's repository, and a restored copy of its backup that no server has run on.
struct Tool {
    repository: PathBuf,
    archive: PathBuf,
    restored: PathBuf,
    restore_command: String,
}

struct History {
    source: ArchivingServer,
    tools: [Tool; 2],
    /// The history file of a copy from before the backups, which was promoted last.
    early_fork: Vec<u8>,
    /// The last segment that either backup needs.
    last_needed: String,
    /// The only segment and the history file of another copy from the first timeline, which was
    /// promoted and then thrown away.
    idle_trial: [PathBuf; 2],
}

fn work(source: &ArchivingServer, rounds: usize) {
    source.cluster.sql(&WORK.repeat(rounds));
    source.switch_wal();
}

/// Starts the stopped server on a new timeline, which follows the newest one in `history`.
fn promote(source: &mut ArchivingServer, history: &str) {
    source.sh("touch data/standby.signal");
    source.cluster.set("restore_command", history);
    source.cluster.set("recovery_target_timeline", "current");
    source.cluster.start();
    source.cluster.sql("SELECT pg_promote()");
}

impl History {
    fn make() -> Self {
        let mut pgbackrest = String::new();
        let mut source = ArchivingServer::start(MAJOR, |source| {
            pgbackrest = pgbackrest::configure(source);
            source.sh("mkdir -p barman/shop/incoming");
            // Each of the three compressions is used for some segments.
            let push = format!(
                "case %f in *[0369CF]) t=none;; *[147AD]) t=gz;; *) t=zst;; esac; \
                 {pgbackrest} --compress-type=$t archive-push %p && \
                 cp %p {0}/%f.tmp && mv {0}/%f.tmp {0}/%f",
                source.home.join("barman/shop/incoming").display()
            );
            source.cluster.stop();
            process::run(
                source
                    .cluster
                    .installation()
                    .command("pg_resetwal")
                    .arg("--wal-segsize=1")
                    .arg(source.cluster.data_dir()),
            );
            // Until its next start, the cluster counts as having `wal_level=minimal`.
            source.cluster.start();
            source.cluster.stop();
            source.sh("cp -a data early");
            source.cluster.start();
            source.cluster.set("archive_command", &push);
        });
        let barman = |source: &ArchivingServer, compression: &str, command: &str| {
            let barman = barman::configure(
                source,
                "barman",
                &format!("backup_method = postgres\n{compression}"),
            );
            source.sh(&format!("{barman} {command}"));
            barman
        };
        work(&source, 1);
        barman(&source, "", "archive-wal shop");
        source.sh(&format!("{pgbackrest} backup --type=full --repo1-bundle"));
        barman(&source, "", "backup --wait shop");
        let last_needed = source.cluster.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
        // One record spans several segments.
        source.cluster.sql("SELECT pg_logical_emit_message(true, '', repeat('long', 600000))");
        work(&source, 3);
        source.cluster.sql(WORK);
        source.cluster.crash();
        source.sh("cp -a data copy; cp -a data trial");
        source.cluster.start();
        work(&source, 3);
        barman(&source, "", "archive-wal shop");
        source.cluster.crash();
        source.sh("rm -r data; mv copy data");
        for _ in 2..=3 {
            promote(&mut source, "false");
            work(&source, 5);
            source.cluster.sql(WORK);
            source.cluster.crash();
        }
        source.cluster.start();
        work(&source, 0);
        let barman = barman(&source, "compression = gzip", "archive-wal shop");
        source.sh(&format!(
            "mkdir restored; cd restored; {pgbackrest} restore --pg1-path=$PWD/pgbackrest --tablespace-map-all=$PWD/spaces;
             {barman} restore --get-wal --tablespace fast:$PWD/fast shop latest $PWD/barman; touch barman/recovery.signal"
        ));
        source.cluster.crash();

        source.cluster.set("archive_mode", "off");
        let archive = source.home.join("repository/archive/shop/15-1");
        source.sh("rm -r data; mv early data");
        promote(&mut source, &format!("cp {}/%f %p", archive.display()));
        source.cluster.stop();
        let early_fork = fs::read(source.home.join("data/pg_wal/00000004.history")).unwrap();

        source.sh("rm -r data; mv trial data");
        promote(&mut source, &format!("cp {}/%f %p", archive.display()));
        let first = source.cluster.sql("SELECT pg_walfile_name(pg_switch_wal())");
        source.cluster.crash();
        let idle_trial =
            [first, "00000004.history".into()].map(|it| source.home.join("data/pg_wal").join(it));

        let tool = |repository: &str, archive, name: &str, restore_command| Tool {
            repository: source.home.join(repository),
            archive,
            restored: source.home.join("restored").join(name),
            restore_command,
        };
        let tools = [
            tool(
                "repository",
                archive,
                "pgbackrest",
                format!("{pgbackrest} --pg1-path=$PWD archive-get %f %p"),
            ),
            tool(
                "barman",
                source.home.join("barman/shop/wals"),
                "barman",
                format!("{barman} get-wal shop %f > %p"),
            ),
        ];
        Self { source, tools, early_fork, last_needed, idle_trial }
    }

    /// Lets a server recover the backup with these settings. Returns the start of the last record and
    /// the time of the last commit in microseconds, or the log if the server does not start.
    fn restore(&self, tool: &Tool, settings: &str) -> Result<(String, u128), String> {
        let copy = Copied::of(&tool.restored);
        // A tablespace must not be shared between restores.
        process::sh(
            &copy.path,
            "for link in pg_tblspc/*; do cp -aL $link ../fast; ln -sfn $PWD/../fast $link; done",
        );
        let settings = format!(
            "restore_command = '{}'\narchive_mode = off\nhot_standby = off\n\
             recovery_target_action = promote\n{settings}\n",
            tool.restore_command
        );
        fs::write(copy.path.join("postgresql.auto.conf"), settings).unwrap();
        let query = "SELECT (extract(epoch FROM pg_last_xact_replay_timestamp()) * 1e6)::bigint";
        let time = copy.try_query(self.source.cluster.installation(), query)?;
        let log = fs::read_to_string(copy.home().join("server.log")).unwrap();
        let lsn = log.split_once("redo done at ").unwrap().1.split_whitespace().next().unwrap();
        Ok((lsn.to_owned(), time.parse().unwrap_or(0)))
    }

    /// Returns the files of the segments after the backups, by timeline and then by position.
    fn segments(&self, tool: &Tool) -> Vec<PathBuf> {
        let is_segment = |path: &PathBuf| {
            let name = path.file_name().unwrap().to_str().unwrap();
            name.get(..24).is_some_and(|it| *it > *self.last_needed && !it.contains(['.', '-']))
                && !name.contains(".partial")
        };
        walk(&tool.archive).into_iter().filter(is_segment).map(|it| tool.archive.join(it)).collect()
    }

    /// Compares pgscan with a default restore. If that fails, the setting that pgscan names must get
    /// around the fault. Returns where the restore ends, and pgscan's result.
    fn judge(&self, tool: &Tool, what: &str) -> (Option<(String, u128)>, Verification) {
        let found = verify(&tool.repository);
        let (recoverable, messages) = (found.recoverable.unwrap(), problems(&found));
        println!("{what}: {recoverable}; {messages}");
        let by_default = self.restore(tool, "");
        assert_eq!(by_default.is_err(), messages.contains("a default restore fails"), "{what}");
        let (lsn, time) = by_default.clone().unwrap_or_else(|log| {
            let advice = messages
                .split_once("set recovery_target_")
                .unwrap_or_else(|| panic!("{what}: {log}"))
                .1;
            let settings = advice.split_once(" to ").unwrap().0.replace(" and ", "\n");
            let restored = self.restore(tool, &format!("recovery_target_{settings}"));
            restored.unwrap_or_else(|log| panic!("{what}: {log}"))
        });
        assert_eq!(recoverable.to_lsn.to_string(), lsn, "{what}");
        let microseconds =
            |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_micros();
        // Without any commit, the time is that of the backup.
        let cluster = found.report.cluster.as_ref().unwrap();
        let began = microseconds(cluster.as_of.min(cluster.control.checkpoint_time));
        assert_eq!(microseconds(recoverable.to), time.max(began), "{what}");
        (by_default.ok(), found)
    }
}

fn verify(repository: &Path) -> Verification {
    let (input, selection) =
        (Input::open(repository).unwrap(), Selection::new().include("orders".parse().unwrap()));
    Job::new(&input).selection(selection).verify(&VerifyOptions::new()).unwrap()
}

fn problems(found: &Verification) -> String {
    let of_row = |status: &Status| match status {
        Status::Damaged(problems) => problems.listed()[0].message.clone(),
        _ => String::new(),
    };
    found.report.rows.iter().map(|row| of_row(&row.status)).collect()
}

/// A file of the archive, and its new contents unless it is removed.
type Change = (PathBuf, Option<Vec<u8>>);

const FAULTS: [&str; 16] = [
    "a segment is lost",
    "a copy from before the backup was promoted",
    "a segment is cut",
    "the newest history file is lost",
    "a bit is flipped",
    "a timeline's first segment is lost",
    "a segment has another one's contents",
    "the older history file is lost",
    "some kilobytes are zeroed",
    "the newest history file has junk",
    "a timeline's first segment is cut",
    "the newest history file is empty",
    "the last segment is cut",
    "a bit is flipped near the start",
    "a segment is lost",
    "a bit is flipped",
];

fn fault(name: &str, history: &History, tool: &Tool, rng: &mut Rng) -> Change {
    let segments = history.segments(tool);
    let is_first = |at: &usize| segments[*at].parent() != segments[at - 1].parent();
    let path = match name {
        _ if name.starts_with("the last") => segments.len() - 1,
        _ if name.starts_with("a timeline's") => {
            rng.choice(Vec::from_iter((1..segments.len()).filter(is_first))).unwrap()
        }
        // Nothing shows that the last segment is lost.
        _ => rng.usize(..segments.len() - 1),
    };
    let (path, other) = (segments[path].clone(), &segments[rng.usize(..segments.len())]);
    let (mut bytes, newest) = (fs::read(&path).unwrap(), tool.archive.join("00000003.history"));
    let at = rng.usize(..bytes.len());
    match name {
        "a copy from before the backup was promoted" => {
            return (tool.archive.join("00000004.history"), Some(history.early_fork.clone()));
        }
        "the newest history file is lost" => return (newest, None),
        "the older history file is lost" => return (tool.archive.join("00000002.history"), None),
        "the newest history file has junk" => return (newest, Some(b"junk\n".to_vec())),
        "the newest history file is empty" => return (newest, Some(Vec::new())),
        _ if name.ends_with("lost") => return (path, None),
        _ if name.ends_with("cut") => bytes.truncate(at),
        "a bit is flipped" => bytes[at] ^= 1 << rng.u8(..8),
        "a bit is flipped near the start" => bytes[at % 40] ^= 1 << rng.u8(..8),
        "some kilobytes are zeroed" => bytes[at..].iter_mut().take(20_000).for_each(|it| *it = 0),
        _ => bytes = fs::read(other).unwrap(),
    }
    (path, Some(bytes))
}

/// Makes the change, and returns the one that undoes it.
fn apply((path, bytes): Change) -> Change {
    let old = fs::read(&path).ok();
    bytes.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
    (path, old)
}

#[test]
#[ignore = "needs PostgreSQL and scripts/install-backup-tools"]
fn the_last_recoverable_commit_is_that_of_a_real_restore() {
    if !testkit::is_selected(MAJOR) {
        return;
    }
    let (history, mut rng) = (History::make(), crate::rng(MAJOR));
    // Barman takes seconds for each restore, so by default it gets only a sample of the faults.
    let is_full = std::env::var_os("PGSCAN_FULL_SWEEP").is_some();
    for (tool, sample) in history.tools.iter().zip([FAULTS.len(), 2]) {
        let (intact, found) = history.judge(tool, "intact");
        let recoverable = found.recoverable.unwrap();
        assert_eq!((&found.checks.archive, recoverable.timeline), (&CheckStatus::Passed, 3));
        assert!(
            intact.is_some()
                && found.report.warnings.iter().all(|it| !it.message.contains("timeline"))
        );

        for name in FAULTS.iter().take(if is_full { FAULTS.len() } else { sample }) {
            let change = fault(name, &history, tool, &mut rng);
            let what = format!("{name} ({})", change.0.display());
            let undo = apply(change);
            let (reached, found) = history.judge(tool, &what);
            // A fault is harmless in a segment that no restore reads, or after a segment's last record.
            assert_eq!(found.checks.archive == CheckStatus::Failed, reached != intact, "{what}");
            assert_eq!(found.report.found_damage(), reached != intact, "{what}");
            apply(undo);
        }
    }
    shown_times_are_valid_targets(&history);
    later_commits_on_an_abandoned_timeline_get_a_warning(&history);
    pgbackrest_refuses_duplicates(&history);
    an_archive_may_end_anywhere(&history);
}

fn shown_times_are_valid_targets(history: &History) {
    let tool = &history.tools[0];
    let shown = verify(&tool.repository).recoverable.unwrap().to_string();
    let words = Vec::from_iter(shown.split(' '));
    for time in [&words[1..3], &words[4..6]] {
        let target = format!("recovery_target_time = '{}'", time.join(" "));
        history.restore(tool, &target).unwrap_or_else(|log| panic!("{target}: {log}"));
    }
}

/// A trial restore has archived a new timeline, and the original server has gone on.
fn later_commits_on_an_abandoned_timeline_get_a_warning(history: &History) {
    let (tool, [segment, history_file]) = (&history.tools[1], &history.idle_trial);
    let name = segment.file_name().unwrap().to_str().unwrap();
    fs::create_dir(tool.archive.join(&name[..16])).unwrap();
    apply((tool.archive.join(&name[..16]).join(name), fs::read(segment).ok()));
    apply((tool.archive.join("00000004.history"), fs::read(history_file).ok()));
    let (_, found) = history.judge(tool, "a trial restore");
    let warns = |it: &Warning| it.message.ends_with("set recovery_target_timeline = '1'");
    assert!(found.report.warnings.iter().any(warns) && !found.report.found_damage());
    assert_eq!(found.recoverable.unwrap().timeline, 4);
}

fn pgbackrest_refuses_duplicates(history: &History) {
    let tool = &history.tools[0];
    let segment = history.segments(tool).remove(1);
    let name = segment.file_name().unwrap().to_str().unwrap();
    let twin = segment.with_file_name(name.replace(&name[25..65], &"0".repeat(40)));
    let undo = apply((twin, fs::read(segment).ok()));
    assert_eq!(history.judge(tool, "a duplicate").1.checks.archive, CheckStatus::Failed);
    apply(undo);
}

/// Removes the segments of the newer timelines, as if they had not been archived yet.
fn an_archive_may_end_anywhere(history: &History) {
    let tool = &history.tools[0];
    let mut segments = history.segments(tool);
    let timeline =
        |path: &Path| path.file_name().unwrap().to_str().unwrap()[..8].parse::<u32>().unwrap();
    for kept_timeline in [2, 1] {
        while let Some(path) = segments.pop_if(|it| timeline(it) > kept_timeline) {
            fs::remove_file(path).unwrap();
        }
        let (reached, found) = history.judge(tool, &format!("only up to timeline {kept_timeline}"));
        assert!(reached.is_some());
        assert_eq!(
            (&found.checks.archive, found.recoverable.unwrap().timeline),
            (&CheckStatus::Passed, kept_timeline)
        );
    }
}
