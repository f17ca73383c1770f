//! Azurite, Microsoft's emulator of Azure's storage, on loopback.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;
use testkit::mock_s3::without_clouds;
use testkit::runner::Run;

use super::answers::{Repository, assert_sound, pgscan};
use super::{barman_cloud, tools};

/// This is `dummy-secret` in base64.
const KEY: &str = "ZHVtbXktc2VjcmV0";
const UPLOAD: &str = r#"
import datetime, os, pathlib, sys
from azure.storage.blob import ContainerClient, generate_container_sas
container = ContainerClient.from_connection_string(os.environ["AZURE_STORAGE_CONNECTION_STRING"], "backups")
if not container.exists():
    container.create_container()
root, prefix, key = pathlib.Path(sys.argv[1]), sys.argv[2], sys.argv[3]
for path in root.rglob("*"):
    if path.is_file():
        container.upload_blob(f"{prefix}/{path.relative_to(root)}", path.read_bytes())
container.upload_blob(f"{prefix}-cold/base.tar", b"tar" * 999).set_standard_blob_tier("Archive")
expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(hours=2)
print(generate_container_sas("dummy", "backups", key, permission="rl", expiry=expiry))
"#;

struct Azurite {
    process: Child,
    endpoint: String,
    _home: TempDir,
}

impl Azurite {
    fn start() -> Self {
        let (home, mut azurite) =
            (TempDir::new().unwrap(), Command::new(tools("azurite").join("azurite-blob")));
        azurite.args(["--blobHost=127.0.0.1", "--blobPort=0", "--inMemoryPersistence", "--silent"]);
        azurite.args(["--disableTelemetry", "--skipApiVersionCheck"]).current_dir(&home);
        azurite.env("AZURITE_ACCOUNTS", format!("dummy:{KEY}")).stdout(Stdio::piped());
        let mut process = azurite.spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
        let url = lines.find_map(|it| Some(it.unwrap().split_once("listens on ")?.1.to_owned()));
        Self { process, endpoint: url.expect("Azurite did not start") + "/dummy", _home: home }
    }

    fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let endpoint = &self.endpoint;
        let connection = format!("AccountName=dummy;AccountKey={KEY};BlobEndpoint={endpoint}");
        without_clouds(command).env("AZURE_STORAGE_CONNECTION_STRING", connection)
    }

    /// Returns a SAS token that allows listing and reading.
    fn upload(&self, repository: &Repository, prefix: &str) -> String {
        let mut python = Command::new(tools("barman").join("python"));
        self.configure(&mut python).args(["-c", UPLOAD]).arg(&repository.path).args([prefix, KEY]);
        testkit::process::run(&mut python).trim().to_owned()
    }
}

impl Drop for Azurite {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
#[ignore = "needs PostgreSQL and scripts/install-backup-tools"]
fn the_fixtures_and_barman_cloud_are_read_from_azurite() {
    if !testkit::is_selected(18) {
        return;
    }
    let (azure, mut token) = (Azurite::start(), String::new());
    for name in ["pgbackrest-gz-aes", "wal-g-lz4"] {
        let repository = Repository::unpack(name);
        token = azure.upload(&repository, name);
        let (_, answers) = repository.answers.iter().next_back().unwrap();
        assert_sound(answers, |it| _ = azure.configure(it).arg(format!("az://backups/{name}")));
    }
    let list = |url: &str, (variable, secret): (&str, &str)| {
        let mut list = pgscan("list");
        without_clouds(&mut list).env("AZURE_STORAGE_SERVICE_ENDPOINT", &azure.endpoint);
        let run =
            Run::of(list.env("AZURE_STORAGE_ACCOUNT", "dummy").env(variable, secret).arg(url));
        let signature = secret.rsplit("sig=").next().unwrap();
        assert!(!run.stderr.contains(signature), "{run:?}");
        run
    };
    let (url, key) = ("az://backups/wal-g-lz4", ("AZURE_STORAGE_KEY", KEY));
    let signed = ("AZURE_STORAGE_SAS_TOKEN", &*token);
    for credential in [key, signed] {
        assert!(list(url, credential).assert_succeeded().stdout.contains("orders_pkey"));
        list("az://backups/wal-g-lz4-cold", credential).assert_could_not_run("the archive tier");
    }
    list(url, (key.0, "d3Jvbmc=")).assert_could_not_run("Azure refused").assert_says(key.0);
    let mut both = pgscan("list");
    let connection = format!("BlobEndpoint={};SharedAccessSignature={token}", azure.endpoint);
    without_clouds(&mut both).env("AZURE_STORAGE_CONNECTION_STRING", connection);
    Run::of(both.env(key.0, "d3Jvbmc=").arg(url)).assert_succeeded();
    list("az://other/wal-g-lz4", key).assert_could_not_run("ContainerNotFound");

    let place = format!("--cloud-provider azure-blob-storage {}/backups/cloud", azure.endpoint);
    let compressions = ["--snappy", "--xz --compression-level=1"];
    let url = "az://backups/cloud";
    barman_cloud::agrees_with_its_restore(url, &place, |it| azure.configure(it), compressions);
}
