//! SeaweedFS, a real S3 server, on loopback.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use tempfile::TempDir;
use testkit::mock_s3::{SECRET, point_at};

use super::answers::{FIXTURES, Repository, assert_sound, pgscan};
use super::{barman, tools};

const UPLOAD: &str = r#"
import pathlib, sys, boto3
endpoint, root, prefix = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3]
s3 = boto3.client("s3", endpoint_url=endpoint)
if not s3.list_buckets()["Buckets"]:
    s3.create_bucket(Bucket="backups")
for path in root.rglob("*"):
    if path.is_file():
        s3.put_object(Bucket="backups", Key=f"{prefix}/{path.relative_to(root)}", Body=path.read_bytes())
"#;

pub struct Seaweed {
    process: Child,
    address: SocketAddr,
    _home: TempDir,
}

impl Seaweed {
    fn start() -> Self {
        let home = TempDir::new().unwrap();
        let credentials = json!([{"accessKey": "dummy", "secretKey": SECRET}]);
        let keys = json!({"identities": [{"name": "dummy", "credentials": credentials, "actions": ["Admin"]}]});
        fs::write(home.path().join("keys.json"), keys.to_string()).unwrap();
        let mut weed = Command::new(tools("seaweedfs").join("weed"));
        // SeaweedFS does not listen on loopback by default.
        weed.args([
            "server",
            "-s3",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
        ]);
        weed.args([
            "-s3.config=keys.json",
            "-dir=.",
            "-s3.port.iceberg=0",
            "-master.volumeSizeLimitMB=100",
        ]);
        weed.args([
            "-master.raftHashicorp",
            "-volume.max=32",
            "-filer.localSocket=filer.sock",
            "-s3.localSocket=s3.sock",
        ]);
        // The ports are released before SeaweedFS takes them. They are below the range from which the
        // kernel chooses, so that the other tests do not get them in the meantime.
        let mut free = (20_000..32_000).filter_map(|it| TcpListener::bind(("127.0.0.1", it)).ok());
        let ports = ["s3", "master", "volume", "filer"].map(|part| {
            ["port", "port.grpc"].map(|port| {
                let free = free.next().unwrap();
                weed.arg(format!("-{part}.{port}={}", free.local_addr().unwrap().port()));
                free
            })
        });
        let address = ports[0][0].local_addr().unwrap();
        drop(ports);
        let log = home.path().join("log");
        let file = File::create(&log).unwrap();
        let process =
            weed.current_dir(&home).stdout(file.try_clone().unwrap()).stderr(file).spawn();
        let (server, start) =
            (Self { process: process.unwrap(), address, _home: home }, Instant::now());
        while TcpStream::connect(address).is_err() {
            assert!(start.elapsed().as_secs() < 90, "{}", fs::read_to_string(&log).unwrap());
            thread::sleep(Duration::from_millis(100));
        }
        server
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        point_at(command, self.address)
    }

    fn upload(&self, root: &Path, prefix: &str) {
        let mut python = Command::new(tools("barman").join("python"));
        testkit::process::run(
            self.configure(&mut python)
                .args(["-c", UPLOAD, &self.endpoint()])
                .arg(root)
                .arg(prefix),
        );
    }
}

impl Drop for Seaweed {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
#[ignore = "needs PostgreSQL and scripts/install-backup-tools"]
fn the_fixtures_and_barman_cloud_are_read_from_a_real_s3_server() {
    if !testkit::is_selected(18) {
        return;
    }
    let s3 = Seaweed::start();
    // Skip the Barman fixture, which has thousands of files. barman-cloud is tested below.
    for name in FIXTURES.into_iter().filter(|&name| name != "barman") {
        let (repository, url) = (Repository::unpack(name), format!("s3://backups/{name}"));
        s3.upload(&repository.path, name);
        for (label, answers) in &repository.answers {
            assert_sound(answers, |command| {
                _ = s3.configure(command).args([&url, "--backup", label])
            });
        }
    }
    let mut refused = pgscan("verify");
    s3.configure(&mut refused)
        .arg("s3://backups/wal-g-lz4")
        .env("AWS_SECRET_ACCESS_KEY", "another-dummy");
    let refused = refused.output().unwrap();
    let message = String::from_utf8_lossy(&refused.stderr);
    assert!(
        refused.status.code() == Some(2) && message.contains("SignatureDoesNotMatch"),
        "{message}"
    );

    barman::cloud_agrees_with_its_restore(&s3);
}
