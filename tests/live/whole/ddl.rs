//! Generates random DDL from a seed.

use fastrand::Rng;

const TABLES: usize = 6;
const STEPS: usize = 60;

/// Returns a script of random steps. Each step is either committed or rolled back, so this tracks
/// the current name of each table.
pub fn random(rng: &mut Rng) -> String {
    let create = |name: &str| {
        format!("CREATE TABLE {name} (k serial PRIMARY KEY, v text); CREATE INDEX ON {name} (v);")
    };
    let mut names: Vec<_> = (0..TABLES).map(|number| format!("t{number}")).collect();
    let mut script: Vec<_> = names.iter().map(|name| create(name)).collect();
    for step in 0..STEPS {
        let (which, commits) = (rng.usize(..TABLES), rng.u8(..3) > 0);
        let (table, mut renamed) = (names[which].clone(), names[which].clone());
        let place = rng.choice(["pg_default", "\"Fast Disk\""]).unwrap();
        let change = match rng.u8(..10) {
            0 => format!("DROP TABLE {table}; {}", create(&table)),
            1 => {
                renamed = format!("\"T {step}\"");
                format!("ALTER TABLE {table} RENAME TO {renamed};")
            }
            2 => format!("TRUNCATE {table};"),
            3 => format!("REINDEX TABLE {table};"),
            4 => format!("ALTER TABLE {table} SET TABLESPACE {place};"),
            5 => format!("CREATE INDEX ON {table} USING hash (k) TABLESPACE {place};"),
            6 => format!("UPDATE {table} SET v = v || 'x' WHERE k % {} = 0;", rng.u8(1..9)),
            7 => format!("DELETE FROM {table} WHERE k % {} = 0;", rng.u8(2..9)),
            _ => format!(
                "INSERT INTO {table} (v) SELECT md5(n::text) FROM generate_series(1, {}) n;",
                rng.u32(1..2000)
            ),
        };
        script.push(format!("BEGIN; {change} {};", if commits { "COMMIT" } else { "ROLLBACK" }));
        if commits {
            names[which] = renamed;
        }
        if rng.u8(..12) == 0 {
            script.push(
                rng.choice(["VACUUM;", "VACUUM FULL pg_class;", "VACUUM FULL pg_index;"])
                    .unwrap()
                    .into(),
            );
        }
    }
    script.join("\n")
}
