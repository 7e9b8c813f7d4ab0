//! Generates `docs/pod-fields.md` from the table.

use std::{env, fs, path::Path};

use super::table::{FieldDecision, FieldRow, TABLE};

const COMMAND: &str = "FARNODE_WRITE_DOCS=1 cargo test --lib page_on_pod_fields";

const INTRODUCTION: &str = "\
Look up a field of a pod's spec here to see what each provider does with it.

| decision | meaning |
| --- | --- |
| yes | It is honoured, as by a kubelet. The cluster provider leaves that to the remote's nodes. |
| refused | The pod does not run, and its status names the field. |
| ignored | The pod runs without it, and gets one Event, `FieldsIgnored`, that lists all such fields. |

`containers` stands for containers of every kind. `a.{b,c}` is two fields, and `a.*` is all of `a`.
*Bare* is the process provider without a sandbox, and *bare slurm* is `--runtime none`. An empty
value is never refused or listed, and nor is a *neutral* one: `false`, unless the row names others.
[Pods](pods.md) has the rules.
";

const HEADER: &str = "\
| field | container | process | bare | slurm | bare slurm | cluster | sim | note |
| --- | --- | --- | --- | --- | --- | --- | --- | --- |
";

fn page() -> String {
    let source = "[one table](../services/lib/pod/src/fields/table.txt)";
    let mut page = format!("# Pod fields\n\nGenerated from {source} by `{COMMAND}`.\n\n");
    page += INTRODUCTION;
    for line in TABLE.lines() {
        if let Some(heading) = line.strip_prefix("== ") {
            page += &format!("\n## {heading}\n\n{HEADER}");
        } else if let Some(row) = FieldRow::parse(line) {
            let note = line.split('|').nth(9).unwrap_or_default();
            page += &page_row(row, note.trim());
        }
    }
    page
}

fn page_row(row: FieldRow, note: &str) -> String {
    // The spaces let a long list wrap.
    let fields = row.pattern.replace(',', ", ");
    let decisions = row.decisions.map(|decision| match decision {
        FieldDecision::Honoured => "yes",
        FieldDecision::Refused => "refused",
        FieldDecision::Ignored => "ignored",
    });
    let note = match row.neutral_values {
        "" => note.to_owned(),
        values => format!("Neutral: `{}`. {note}", values.replace(' ', "`, `")),
    };
    format!(
        "| `{fields}` | {} | {} |\n",
        decisions.join(" | "),
        note.trim()
    )
}

#[test]
fn the_page_on_pod_fields_is_the_tables() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../docs/pod-fields.md");
    if env::var_os("FARNODE_WRITE_DOCS").is_some() {
        fs::write(&path, page()).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == page(),
        "run: {COMMAND}"
    );
}
