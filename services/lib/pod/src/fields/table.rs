//! Reads the table of decisions.

use std::sync::LazyLock;

/// What a provider does with a field that a pod sets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldDecision {
    /// It has the effect that it has under a kubelet.
    Honoured,
    /// The pod does not run, and a message names the field.
    Refused,
    /// The pod runs without it, and an Event names the field.
    Ignored,
}

/// The table's columns, in their order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ShippedProvider {
    /// The container provider.
    Container,
    /// The process provider, with bubblewrap.
    Process,
    /// The process provider, without bubblewrap.
    BareProcess,
    /// The Slurm provider, with Apptainer.
    Slurm,
    /// The Slurm provider, with `--runtime none`.
    BareSlurm,
    /// The cluster provider.
    Cluster,
    /// The sim provider.
    Sim,
}

impl ShippedProvider {
    /// As `farnode provider` has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::Process | Self::BareProcess => "process",
            Self::Slurm | Self::BareSlurm => "slurm",
            Self::Cluster => "cluster",
            Self::Sim => "sim",
        }
    }
}

/// One line of the table.
#[derive(Clone, Copy)]
pub(super) struct FieldRow {
    /// By [`ShippedProvider`].
    pub decisions: [FieldDecision; 7],
    /// Its paths, as they are written.
    pub pattern: &'static str,
    /// The values that ask for nothing, separated by spaces.
    pub neutral_values: &'static str,
}

pub(super) const TABLE: &str = include_str!("table.txt");

/// Each path, without any `.*`, and its row. They are sorted by path.
static ROWS: LazyLock<Vec<(String, FieldRow)>> = LazyLock::new(|| {
    let mut rows = Vec::new();
    for line in TABLE.lines() {
        let Some(row) = FieldRow::parse(line) else {
            continue;
        };
        for path in expand(row.pattern) {
            rows.push((path.trim_end_matches(".*").to_owned(), row));
        }
    }
    rows.sort_by(|(a, _), (b, _)| a.cmp(b));
    rows
});

impl FieldRow {
    /// `None` for a line that is no row, such as a comment or a heading.
    pub fn parse(line: &'static str) -> Option<Self> {
        let mut cells = line.split('|').map(str::trim);
        let mut decisions = [FieldDecision::Honoured; 7];
        for decision in &mut decisions {
            *decision = match cells.next()? {
                "honoured" => FieldDecision::Honoured,
                "refused" => FieldDecision::Refused,
                "ignored" => FieldDecision::Ignored,
                _ => return None,
            };
        }
        Some(Self {
            decisions,
            pattern: cells.next()?,
            neutral_values: cells.next().unwrap_or_default(),
        })
    }
}

/// The paths that a pattern with braces stands for.
pub(super) fn expand(pattern: &str) -> Vec<String> {
    let Some((before, rest)) = pattern.split_once('{') else {
        return vec![pattern.to_owned()];
    };
    let (choices, after) = rest.split_once('}').unwrap_or((rest, ""));
    choices
        .split(',')
        .flat_map(|choice| expand(&format!("{before}{choice}{after}")))
        .collect()
}

/// The row that has exactly this path.
pub(super) fn row_of(path: &str) -> Option<&'static FieldRow> {
    let found = ROWS.binary_search_by(|(listed, _)| listed.as_str().cmp(path));
    Some(&ROWS[found.ok()?].1)
}

/// What the provider does with a field. `None` unless the table has exactly this path.
pub fn decision(provider: ShippedProvider, path: &str) -> Option<FieldDecision> {
    Some(row_of(path)?.decisions[provider as usize])
}

/// Every path that has a decision.
pub fn all_paths() -> impl Iterator<Item = &'static str> {
    ROWS.iter().map(|(path, _)| path.as_str())
}

/// The paths for which the provider has decided so, less those that lie below another of them.
pub fn paths_with(provider: ShippedProvider, wanted: FieldDecision) -> Vec<String> {
    let is_wanted = |path: &str| decision(provider, path) == Some(wanted);
    let is_covered = |path: &str| {
        let mut dots = path.match_indices('.');
        dots.any(|(end, _)| is_wanted(&path[..end]))
    };
    ROWS.iter()
        .filter(|(path, row)| row.decisions[provider as usize] == wanted && !is_covered(path))
        .map(|(path, _)| path.clone())
        .collect()
}
