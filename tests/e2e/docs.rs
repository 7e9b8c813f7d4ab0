//! The pages that are generated, or whose commands are run.

use std::{fmt::Write, process::Stdio};

use prost::Message;
use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet,
    field_descriptor_proto::Label,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use crate::harness::*;

/// The comment of the element at this path, less the blank that follows `//`.
fn comment(file: &FileDescriptorProto, path: &[usize]) -> String {
    let locations = &file.source_code_info.as_ref().unwrap().location;
    let location = locations.iter().find(|location| {
        location
            .path
            .iter()
            .map(|step| *step as usize)
            .eq(path.iter().copied())
    });
    let lines = location
        .unwrap()
        .leading_comments()
        .lines()
        .map(|line| line.strip_prefix(' ').unwrap_or(line));
    lines.collect::<Vec<_>>().join("\n")
}

fn cell(text: &str) -> String {
    text.split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .replace('|', "\\|")
}

fn link(name: &str) -> String {
    match name.strip_prefix(".farnode.") {
        Some(own) => format!(
            "[{}](#{})",
            own.rsplit('.').next().unwrap(),
            own.replace('.', "").to_lowercase()
        ),
        None => name.trim_start_matches('.').to_owned(),
    }
}

fn type_of(field: &FieldDescriptorProto, message: &DescriptorProto) -> String {
    let entry = message
        .nested_type
        .iter()
        .find(|nested| field.type_name().ends_with(&format!(".{}", nested.name())));
    let plain = match field.type_name() {
        "" => field
            .r#type()
            .as_str_name()
            .trim_start_matches("TYPE_")
            .to_lowercase(),
        name => link(name),
    };
    match (entry, field.oneof_index) {
        (Some(entry), _) => {
            format!(
                "map of {} to {}",
                type_of(&entry.field[0], entry),
                type_of(&entry.field[1], entry)
            )
        }
        _ if field.label() == Label::Repeated => format!("repeated {plain}"),
        _ if field.proto3_optional() => format!("optional {plain}"),
        (_, Some(index)) => format!(
            "{plain}, one of `{}`",
            message.oneof_decl[index as usize].name()
        ),
        _ => plain,
    }
}

fn describe(file: &FileDescriptorProto, page: &mut String) -> std::fmt::Result {
    let package = file.package().trim_start_matches("farnode.");
    writeln!(page, "\n## {}", file.name())?;
    for (at, service) in file.service.iter().enumerate() {
        writeln!(
            page,
            "\n### service {}\n\n{}",
            service.name(),
            comment(file, &[6, at])
        )?;
        for (index, method) in service.method.iter().enumerate() {
            let side = |streams, name| {
                format!("{}{}", if streams { "stream of " } else { "" }, link(name))
            };
            let request = side(method.client_streaming(), method.input_type());
            let reply = side(method.server_streaming(), method.output_type());
            writeln!(
                page,
                "\n#### {}\n\n{request} → {reply}\n\n{}",
                method.name(),
                comment(file, &[6, at, 2, index])
            )?;
        }
    }
    for (at, message) in file.message_type.iter().enumerate() {
        writeln!(
            page,
            "\n### {package}.{}\n\n{}",
            message.name(),
            comment(file, &[4, at])
        )?;
        for (index, field) in message.field.iter().enumerate() {
            let head = if index == 0 {
                "\n| field | type | meaning |\n| --- | --- | --- |\n"
            } else {
                ""
            };
            writeln!(
                page,
                "{head}| `{}` | {} | {} |",
                field.name(),
                type_of(field, message),
                cell(&comment(file, &[4, at, 2, index]))
            )?;
        }
    }
    for (at, choice) in file.enum_type.iter().enumerate() {
        writeln!(
            page,
            "\n### {package}.{}\n\n{}\n\n| value | meaning |\n| --- | --- |",
            choice.name(),
            comment(file, &[5, at])
        )?;
        for (index, value) in choice.value.iter().enumerate() {
            writeln!(
                page,
                "| `{}` | {} |",
                value.name(),
                cell(&comment(file, &[5, at, 2, index]))
            )?;
        }
    }
    Ok(())
}

#[test]
fn the_api_reference_is_fresh() {
    let mut files = FileDescriptorSet::decode(farnode_proto::DESCRIPTORS)
        .unwrap()
        .file;
    files.retain(|file| file.package().starts_with("farnode."));
    files.sort_by_key(|file| {
        (
            !file.package().contains("provider"),
            file.name().contains("object"),
            file.name().to_owned(),
        )
    });
    let command = "FARNODE_WRITE_DOCS=1 cargo test api_reference";
    let mut page = format!(
        "# API reference\n\nGenerated from [the protos](../proto/farnode) by `{command}`.\n"
    );
    files
        .iter()
        .for_each(|file| describe(file, &mut page).unwrap());
    if std::env::var_os("FARNODE_WRITE_DOCS").is_some() {
        std::fs::write(source("docs/api.md"), &page).unwrap();
    }
    assert!(
        std::fs::read_to_string(source("docs/api.md")).unwrap() == page,
        "run: {command}"
    );
}

/// Reads a watch until a line holds the expected words.
async fn watch_shows(mut command: Command, expected: &str) -> bool {
    let command = command.stdout(Stdio::piped()).kill_on_drop(true);
    let mut grpcurl = command.spawn().unwrap();
    let mut lines = BufReader::new(grpcurl.stdout.take().unwrap()).lines();
    while let Some(line) = lines.next_line().await.unwrap() {
        if line.contains(expected) {
            return true;
        }
    }
    false
}

/// Each command runs once, in the page's order, as a reader would run it.
#[tokio::test]
async fn the_grpcurl_page_shows_what_it_says() {
    let rig = Rig::new("manual").await;
    rig.start("manual", "provider sim --node-prefix manual");
    rig.start("spare", "provider sim --node-prefix manual");
    rig.services(&["manual"], "", "");
    rig.pod("hello", json!({"spec": {"nodeName": "manual-0"}}))
        .await;
    rig.wait("pods", "hello", is_ready).await;
    // taint starts last, so that its first snapshot has the node.
    rig.taint("").await;
    rig.serving("spare").await;

    let grpcurl = SHARED
        .programs
        .path(&farnode_dev::programs::GRPCURL)
        .unwrap();
    let servers = [
        ("7450", "manual"),
        ("7460", "spare"),
        ("7440", "cache"),
        ("7441", "taint"),
    ];
    for (documented, expected) in documented_commands("docs/grpcurl.md") {
        let expected = expected.replace("sim-0", "manual-0");
        // A busy machine can use up a watch's two seconds before its first message.
        let mut line = documented.replace("sim-0", "manual-0").replace(
            "-max-time 2 ",
            &format!("-max-time {} ", PATIENCE.as_secs()),
        );
        for (port, name) in servers {
            let socket = rig.socket(name).grpcurl_target();
            line = line.replace(&format!("127.0.0.1:{port}"), &socket);
        }

        let mut command = Command::new(&grpcurl);
        command.args(&words(&line)[1..]);
        if line.contains("-max-time") {
            let shown = watch_shows(command, &expected).await;
            assert!(shown, "{documented} never showed {expected}");
        } else {
            let output = run(&mut command).await.ok();
            assert!(output.contains(&expected), "{documented} gave {output}");
        }
    }
}
