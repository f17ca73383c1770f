//! Opens the HTML page in Chromium.

use std::path::Path;
use std::process::Command;
use std::{fs, io};

use serde_json::{Value, json};

use super::advice::ODD_SCHEMA;

/// This script runs after the page's own script. It replaces the document with its observations, as
/// JSON.
const PROBE: &str = r#"<script>
  // Headless Chromium has no window under 500 px, so narrow the page itself to a phone's 400 px.
  if (innerWidth < 600) document.documentElement.style.width = "400px";
  const table = document.querySelector("table");
  const sizes = () => {
    table.tHead.querySelectorAll("button")[1].click();
    return [...table.tBodies[0].rows].map((row) => Number(row.cells[1].dataset.value));
  };
  const brightness = (colour) => colour.match(/\d+/g).slice(0, 3).reduce((sum, it) => sum + +it, 0) / 3;
  const seen = {
    first: sizes(),
    second: sizes(),
    names: [...table.tBodies[0].rows].map((row) => row.cells[0].textContent),
    sql: table.querySelectorAll("pre").length,
    filtered: (() => {
      const filter = document.querySelector("input");
      filter.value = "EVENTS_2";
      filter.dispatchEvent(new Event("input"));
      const shown = [...table.tBodies[0].rows].filter((row) => row.offsetHeight > 0);
      filter.value = "";
      filter.dispatchEvent(new Event("input"));
      return shown.map((row) => row.cells[0].firstChild.textContent);
    })(),
    columns: [...table.tHead.rows[0].cells].filter((it) => it.offsetWidth > 0).map((it) => it.textContent),
    overflows: table.offsetWidth > document.body.clientWidth,
    scripts: document.scripts.length,
    fetching: document.querySelectorAll("[src], [href]:not([href^='#'], [href^='data:'])").length
      + performance.getEntriesByType("resource").length,
    links: [...document.querySelectorAll("td a")].map((link) => !!document.querySelector(link.hash)),
    maps: [...document.querySelectorAll(".map")].map((map) => map.getBBox().width),
    foreground: brightness(getComputedStyle(document.body).color),
    background: brightness(getComputedStyle(document.body).backgroundColor),
  };
  document.documentElement.textContent = JSON.stringify(seen);
</script>"#;

pub fn check_page(page: &Path) {
    let probed = page.with_file_name("probed.html");
    fs::write(&probed, fs::read_to_string(page).unwrap() + PROBE).unwrap();
    for is_dark in [false, true] {
        let Some(seen) = open(&probed, is_dark) else {
            return testkit::skip("opening the page", "chromium is not on PATH");
        };
        let numbers = |name| {
            Vec::<f64>::from_iter(seen[name].as_array().unwrap().iter().flat_map(Value::as_f64))
        };
        let (first, second) = (numbers("first"), numbers("second"));
        assert!(
            first.is_sorted_by(|a, b| a >= b) && second.is_sorted() && first != second,
            "{seen}"
        );
        assert!(seen["names"].to_string().contains(ODD_SCHEMA), "{seen}");
        assert_eq!((&seen["scripts"], &seen["fetching"]), (&2.into(), &0.into()), "{seen}");
        assert_eq!(seen["filtered"], json!(["shop.public.events_k (2 of 3 partitions)"]), "{seen}");
        assert!(seen["sql"].as_u64() > Some(first.len() as u64), "{seen}");
        let links = seen["links"].as_array().unwrap();
        assert!(!links.is_empty() && links.iter().all(|found| found == true), "{seen}");
        assert!(
            !numbers("maps").is_empty() && numbers("maps").iter().all(|&it| it == 64.0),
            "{seen}"
        );
        let columns = match is_dark {
            true => json!(["Index", "reclaimable", "action"]),
            false => json!(["Index", "size", "rebuilt", "reclaimable", "bloat", "cause", "action"]),
        };
        assert_eq!((&seen["columns"], &seen["overflows"]), (&columns, &json!(false)), "{seen}");
        let contrast = seen["foreground"].as_f64().unwrap() - seen["background"].as_f64().unwrap();
        assert!(if is_dark { contrast > 150.0 } else { contrast < -150.0 }, "{seen}");
    }
}

/// Returns the observations of [`PROBE`], or `None` if Chromium is not installed. The dark page is
/// opened in a narrow window and the light page in a wide one.
fn open(page: &Path, is_dark: bool) -> Option<Value> {
    let profile = tempfile::tempdir().unwrap();
    let mut chromium = Command::new("chromium");
    chromium
        .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"])
        .args(["--disable-background-networking", "--disable-component-update", "--dump-dom"])
        .args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"))
        .arg(format!("--blink-settings=preferredColorScheme={}", u8::from(!is_dark)))
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .arg(if is_dark { "--window-size=400,800" } else { "--window-size=1280,800" })
        .arg(page);
    let output = match chromium.output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
        output => output.unwrap(),
    };
    let dom = String::from_utf8_lossy(&output.stdout);
    let text = dom.find('{').zip(dom.rfind('}')).map(|(start, end)| &dom[start..=end]);
    let text = text.unwrap_or_default().replace("&lt;", "<").replace("&gt;", ">");
    Some(serde_json::from_str(&text).unwrap_or_else(|_| panic!("{output:?}")))
}
