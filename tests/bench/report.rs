//! Medians, spreads, ratios and targets: as tables, as JSON and as a plot.

use std::{collections::BTreeMap, fmt::Write, path::Path};

use clap::ValueEnum;
use serde_json::{Value, json};

use crate::{contender::Kind, scenarios::*};

/// farnode's median, over the other contender's if there is one, may be at most the limit.
const TARGETS: &[(&str, Option<Kind>, f64)] = &[
    (READY, Some(Kind::Floor), 1.15),
    (READY, Some(Kind::VkUnlimited), 1.0),
    (BACKLOG, Some(Kind::Floor), 1.15),
    (BACKLOG, Some(Kind::VkUnlimited), 1.0),
    (DELETED, Some(Kind::VkUnlimited), 1.0),
    (P50, Some(Kind::VkUnlimited), 1.0),
    (P99, Some(Kind::VkUnlimited), 1.0),
    (STATUS_WRITES, None, 1.0),
    (CPU, Some(Kind::VkUnlimited), 0.5),
    (MEMORY, Some(Kind::VkUnlimited), 0.6),
    (FLEET, Some(Kind::VkUnlimited), 0.05),
    (UNRELATED, None, 10.0),
    (PEAK, None, 200.0),
    (LARGE, None, 300.0),
    (NOT_READY, None, 0.0),
    (LATENESS, None, 2.0),
    (IDLE_WRITES, None, 0.0),
    (GROWTH[0], None, 12.0),
    (GROWTH[1], None, 12.0),
    (GROWTH[2], None, 12.0),
    (GROWTH[3], None, 12.0),
    (GROWTH[4], None, 12.0),
    (GROWTH[5], None, 12.0),
    (HANDOVER, None, 2.0),
    (TAKEOVER, None, 20.0),
];

const COMPARED: [&str; 10] = [
    READY,
    BACKLOG,
    DELETED,
    P50,
    P99,
    STATUS_WRITES,
    EVENTS,
    CPU,
    MEMORY,
    FLEET,
];

/// Samples by measure and contender, in rising order.
#[derive(Default)]
pub struct Results(BTreeMap<String, BTreeMap<String, Vec<f64>>>);

fn figure(value: f64) -> String {
    format!(
        "{value:.*}",
        if value >= 100.0 || value == 0.0 {
            0
        } else if value >= 3.0 {
            1
        } else {
            2
        }
    )
}

impl Results {
    pub fn read(file: &Path) -> Self {
        let mut all: Value = serde_json::from_str(&std::fs::read_to_string(file).unwrap()).unwrap();
        Self(serde_json::from_value(all["samples"].take()).unwrap())
    }

    pub fn add(&mut self, measure: &str, kind: Kind, value: f64) {
        let samples = self
            .0
            .entry(measure.to_owned())
            .or_default()
            .entry(kind.name().to_owned())
            .or_default();
        samples.push((value * 1e4).round() / 1e4);
        samples.sort_by(f64::total_cmp);
    }

    /// The median, the least and the most.
    fn spread(&self, measure: &str, kind: Kind) -> Option<[f64; 3]> {
        let all = self.0.get(measure)?.get(kind.name())?;
        Some([
            (all[all.len() / 2] + all[(all.len() - 1) / 2]) / 2.0,
            all[0],
            all[all.len() - 1],
        ])
    }

    fn verdicts(&self) -> impl Iterator<Item = (&'static str, Option<Kind>, f64, f64)> {
        TARGETS.iter().filter_map(|&(measure, other, limit)| {
            let base = other.map_or(Some(1.0), |other| Some(self.spread(measure, other)?[0]))?;
            Some((
                measure,
                other,
                limit,
                self.spread(measure, Kind::Farnode)?[0] / base,
            ))
        })
    }

    pub fn tables(&self) -> String {
        let kinds = Kind::value_variants();
        let mut text = format!(
            "| median (least–most) | {} |\n|{}\n",
            Vec::from_iter(kinds.iter().map(|kind| kind.name())).join(" | "),
            " --- |".repeat(kinds.len() + 1)
        );
        for measure in COMPARED {
            let cell =
                |kind: &Kind| match self.spread(measure, *kind).map(|spread| spread.map(figure)) {
                    Some([median, least, most]) if least != most => {
                        format!("{median} ({least}–{most})")
                    }
                    other => other.map(|[median, ..]| median).unwrap_or_default(),
                };
            writeln!(
                text,
                "| {measure} | {} |",
                Vec::from_iter(kinds.iter().map(cell)).join(" | ")
            )
            .unwrap();
        }
        text +=
            "\n| measure | against | at most | reached | met |\n| --- | --- | --- | --- | --- |\n";
        for (measure, other, limit, reached) in self.verdicts() {
            let (against, unit, met) = (
                other.map_or("", Kind::name),
                if other.is_some() { "×" } else { "" },
                if reached <= limit { "yes" } else { "**no**" },
            );
            let reached = if other.is_some() {
                format!("{reached:.3}")
            } else {
                figure(reached)
            };
            writeln!(
                text,
                "| {measure} | {against} | {limit}{unit} | {reached}{unit} | {met} |"
            )
            .unwrap();
        }
        text
    }

    pub fn write(&self, file: &Path) {
        let summary = |measure: &String| {
            let spreads = Kind::value_variants()
                .iter()
                .filter_map(|kind| Some((kind.name(), self.spread(measure, *kind)?)));
            Value::from_iter(spreads.map(|(name, [median, least, most])| {
                (
                    name,
                    json!({"median": median, "least": least, "most": most}),
                )
            }))
        };
        let summaries = Value::from_iter(
            self.0
                .keys()
                .map(|measure| (measure.clone(), summary(measure))),
        );
        let targets = self.verdicts().map(|(measure, other, limit, reached)| {
            json!({"measure": measure, "against": other.map(Kind::name), "limit": limit, "reached": reached, "met": reached <= limit})
        });
        let all = json!({"samples": self.0, "summaries": summaries, "targets": Value::from_iter(targets)});
        std::fs::write(file, format!("{all:#}\n")).unwrap();
        std::fs::write(file.with_extension("svg"), self.plot()).unwrap();
    }

    /// Bars of the medians, with a line from the least to the most. The limited variants would dwarf the rest.
    fn plot(&self) -> String {
        let kinds = [
            (Kind::Farnode, "#1b6ca8"),
            (Kind::VkUnlimited, "#d9822b"),
            (Kind::Floor, "#999"),
        ];
        let mut body = String::new();
        for (index, measure) in [READY, DELETED, P50, CPU, MEMORY, FLEET]
            .into_iter()
            .enumerate()
        {
            let (left, top) = (16 + index % 2 * 440, 26 + index / 2 * 100);
            writeln!(
                body,
                r#"<text x="{left}" y="{top}" font-weight="bold">{measure}</text>"#
            )
            .unwrap();
            let bars: Vec<_> = kinds
                .iter()
                .filter_map(|(kind, colour)| {
                    Some((kind.name(), colour, self.spread(measure, *kind)?))
                })
                .collect();
            let scale = 190.0
                / bars
                    .iter()
                    .map(|(.., spread)| spread[2])
                    .fold(f64::MIN_POSITIVE, f64::max);
            for (row, (name, colour, spread)) in bars.into_iter().enumerate() {
                let (y, [width, from, to], value) = (
                    top + 22 + row * 22,
                    spread.map(|value| (value * scale).round()),
                    figure(spread[0]),
                );
                writeln!(body, r#"<g transform="translate({},{y})"><text x="-8" text-anchor="end">{name}</text><rect y="-12" width="{width}" height="16" fill="{colour}"/><path d="M{from} -4H{to}" stroke="black"/><text x="{}">{value}</text></g>"#, left + 180, to + 6.0).unwrap();
            }
        }
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"890\" height=\"310\" font-family=\"sans-serif\" font-size=\"12\">\n<rect width=\"890\" height=\"310\" fill=\"white\"/>\n{body}</svg>\n"
        )
    }
}
