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
use testkit::runner::Run;

use super::answers::{FIXTURES, Repository, assert_sound, pgscan};
use super::{barman_cloud, tools};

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

const CERTIFICATES: &str = "
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    $new -subj /CN=authority -keyout ca.key -out ca.pem
    $new -subj /CN=stranger -keyout other.key -out other.pem
    $new -subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false";

pub struct Seaweed {
    process: Child,
    address: SocketAddr,
    /// The same server, with a certificate that only `ca.pem` in its `home` vouches for.
    https: SocketAddr,
    home: TempDir,
}

impl Seaweed {
    fn start() -> Self {
        let home = TempDir::new().unwrap();
        let credentials = json!([{"accessKey": "dummy", "secretKey": SECRET}]);
        let keys = json!({"identities": [{"name": "dummy", "credentials": credentials, "actions": ["Admin"]}]});
        fs::write(home.path().join("keys.json"), keys.to_string()).unwrap();
        testkit::process::sh(home.path(), CERTIFICATES);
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
        let https = free.next().unwrap().local_addr().unwrap();
        weed.args(["-s3.cert.file=server.pem", "-s3.key.file=server.key"]);
        weed.arg(format!("-s3.port.https={}", https.port()));
        drop(ports);
        let log = home.path().join("log");
        let file = File::create(&log).unwrap();
        let process =
            weed.current_dir(&home).stdout(file.try_clone().unwrap()).stderr(file).spawn();
        let (server, start) =
            (Self { process: process.unwrap(), address, https, home }, Instant::now());
        while [address, https].iter().any(|it| TcpStream::connect(it).is_err()) {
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
    s3.configure(&mut refused).arg("s3://backups/wal-g-lz4");
    Run::of(refused.env("AWS_SECRET_ACCESS_KEY", "another-dummy"))
        .assert_could_not_run("SignatureDoesNotMatch");

    https_needs_the_private_ca(&s3);
    barman_cloud::in_s3(&s3);
    barman_cloud::incremental_backups_in_s3(&s3);
}

fn https_needs_the_private_ca(s3: &Seaweed) {
    let list = |bundle: Option<&str>| {
        let mut list = pgscan("list");
        s3.configure(&mut list).env("AWS_ENDPOINT_URL", format!("https://{}", s3.https));
        list.envs(bundle.map(|name| ("AWS_CA_BUNDLE", s3.home.path().join(name))));
        Run::of(list.arg("s3://backups/pgbackrest-zst"))
    };
    assert!(list(Some("ca.pem")).assert_succeeded().stdout.contains("orders_pkey"));
    for bundle in [None, Some("other.pem")] {
        list(bundle)
            .assert_could_not_run("certificate is not accepted")
            .assert_says("AWS_CA_BUNDLE");
    }
    list(Some("ca.key")).assert_could_not_run("has no certificate in PEM format");
    list(Some("absent")).assert_could_not_run("cannot be read");
}
