//! Wrong answers of an object store, and Google Cloud Storage. The mock server gives both.

use testkit::mock_s3::{Behaviour, MockS3};

use super::answers::Repository;
use super::s3::{URL, run};

/// Asserts that `verify` stops with these words, and does not call the repository damaged.
#[track_caller]
fn assert_store_fails(repository: &Repository, behaviour: Behaviour, words: &str) {
    let server = MockS3::start(repository.home.path(), behaviour);
    let run = run(&server, "verify", &[URL]);
    assert!(!run.assert_could_not_run(words).stderr.contains("damage"), "{run:?}");
}

#[test]
fn a_listing_that_loops_or_is_no_listing_is_a_failure_of_the_store() {
    let repository = Repository::unpack("pgbackrest-zst");
    let listing = |inner| format!("<ListBucketResult>{inner}</ListBucketResult>");
    for (body, words) in [
        (listing("<NextContinuationToken>1</NextContinuationToken>"), "would never end"),
        (listing("<IsTruncated>true</IsTruncated>"), "the listing is incomplete"),
        ("<html><body>Please sign in</body></html>".to_owned(), "not a listing"),
        ("<Error><Code>InternalError</Code></Error>".to_owned(), "not a listing"),
        (String::new(), "not a listing"),
    ] {
        for folder in ["prefix=", "bundle%2F", "18-1%2F"] {
            assert_store_fails(&repository, Behaviour::answering(folder, 200, "", &body), words);
        }
    }
}

#[test]
fn a_refusal_names_its_cause() {
    const WRONG_REGION: &str =
        "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>";
    let repository = Repository::unpack("pgbackrest-zst");
    for (behaviour, words) in [
        (Behaviour::failing("F/bundle/1", 403, "InvalidObjectState"), "archived in Glacier"),
        (Behaviour::failing("0000000011-", 403, "InvalidObjectState"), "archived in Glacier"),
        (Behaviour::failing("list-type", 403, "AccessDenied"), "s3:ListBucket"),
        (Behaviour::answering("", 400, "", WRONG_REGION), "set AWS_REGION=eu-west-1"),
        (
            Behaviour::answering("", 301, "x-amz-bucket-region: eu-north-1\r\n", ""),
            "set AWS_REGION=eu-north-1",
        ),
    ] {
        assert_store_fails(&repository, behaviour, words);
    }
}

#[test]
fn a_file_that_is_fetched_early_but_never_needed_may_fail() {
    let repository = Repository::unpack("pgbackrest-zst");
    let behaviour = Behaviour::failing("archive.info", 403, "AccessDenied");
    let server = MockS3::start(repository.home.path(), behaviour);
    run(&server, "list", &[URL, "--wal=off"]).assert_succeeded();
    run(&server, "list", &[URL]).assert_could_not_run("refused the request");
}

#[cfg(feature = "gcs")]
#[test]
fn google_cloud_storage_gives_the_restored_servers_figures() {
    use std::sync::atomic::Ordering::Relaxed;

    const URL: &str = "gs://backups/repository";
    for name in ["pgbackrest-gz-aes", "wal-g-lz4"] {
        let repository = Repository::unpack(name);
        let behaviour =
            Behaviour { page_size: Some(5), busy_every: Some(23), ..Default::default() };
        let server = MockS3::start(repository.home.path(), behaviour);
        let (_, answers) = repository.answers.iter().next_back().unwrap();
        super::assert_sound(answers, |command| _ = server.configure(command).arg(URL));
        let counts = &server.counts;
        assert!(counts.later_pages.load(Relaxed) > 0);
        assert!(counts.with_token.load(Relaxed) >= counts.requests.load(Relaxed));

        let server = MockS3::start(repository.home.path(), Behaviour::failing("", 403, "Denied"));
        let refused = run(&server, "list", &[URL]);
        refused.assert_could_not_run("Google Cloud Storage refused").assert_says("objects.list");
    }
}

#[cfg(feature = "gcs")]
#[test]
fn googles_credentials_are_never_printed() {
    const JSON: &str = r#"{"type": "service_account", "private_key": "dummy-private-key"}"#;
    let home = tempfile::TempDir::new().unwrap();
    let (server, quoted) =
        (MockS3::start(home.path(), Behaviour::default()), home.path().join("a"));
    std::fs::write(&quoted, format!("{JSON:?}")).unwrap();
    for value in [JSON.as_ref(), quoted.as_os_str()] {
        let mut list = super::answers::pgscan("list");
        server
            .configure(&mut list)
            .env("GOOGLE_APPLICATION_CREDENTIALS", value)
            .arg("gs://backups");
        let run = testkit::runner::Run::of(list.env_remove("CLOUDSDK_AUTH_ACCESS_TOKEN"));
        assert!(!run.assert_could_not_run("must be the path").stderr.contains("dummy-private"));
    }
}
