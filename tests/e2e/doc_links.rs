//! The links of the README and the manual, many of which lead into the code.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::harness::source;

/// The lines of a page, less its blocks of code.
fn prose(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let outside_blocks = text.split("```").step_by(2);
    outside_blocks
        .flat_map(str::lines)
        .map(str::to_owned)
        .collect()
}

fn links(page: &Path) -> Vec<String> {
    let text = prose(page).join("\n");
    let after_labels = text.split("](").skip(1);
    after_labels
        .filter_map(|rest| Some(rest.split_once(')')?.0.to_owned()))
        .collect()
}

/// The anchor that GitHub gives a line, if that is a heading.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim();
    let mut anchor = title.to_lowercase().replace(' ', "-");
    anchor.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
    Some(anchor)
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
    let target = match file {
        "" => page.to_owned(),
        _ => page.with_file_name(file),
    };
    let is_wanted = |line: &String| anchor(line).as_deref() == Some(fragment);
    target.exists() && (fragment.is_empty() || prose(&target).iter().any(is_wanted))
}

#[test]
fn every_link_within_the_repository_leads_to_a_file_and_a_heading() {
    let mut pages = vec![PathBuf::from(source("README.md"))];
    for entry in fs::read_dir(source("docs")).unwrap() {
        pages.push(entry.unwrap().path());
    }
    pages.retain(|page| page.extension() == Some("md".as_ref()));

    let mut checked = 0;
    let mut broken = Vec::new();
    for page in pages {
        for link in links(&page).iter().filter(|link| !link.contains("://")) {
            checked += 1;
            if !leads_somewhere(&page, link) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(checked > 0, "no link was found");
    assert!(broken.is_empty(), "{broken:#?}");
}
