//! The commands in `docs/`, read when a test runs so that the two cannot drift apart.

use std::fs;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

use crate::control_plane::checkout;

/// The `sh` blocks between this heading and the next, of which there must be some.
#[track_caller]
pub fn section(page: &str, heading: &str) -> Vec<String> {
    let blocks = shell_blocks(&fs::read_to_string(checkout().join("docs").join(page)).unwrap(), heading);
    assert!(!blocks.is_empty(), "docs/{page} has no commands under {heading:?}");
    blocks
}

fn shell_blocks(markdown: &str, wanted: &str) -> Vec<String> {
    let (mut blocks, mut text, mut is_wanted, mut is_shell) = (Vec::new(), String::new(), false, false);
    for event in Parser::new(markdown) {
        match event {
            Event::Start(Tag::Heading { .. }) => text.clear(),
            Event::Start(Tag::CodeBlock(kind)) => {
                is_shell = kind == CodeBlockKind::Fenced("sh".into());
                text.clear();
            }
            Event::Text(more) | Event::Code(more) => text += &more,
            Event::End(TagEnd::Heading(_)) => is_wanted = text == wanted,
            Event::End(TagEnd::CodeBlock) if is_wanted && is_shell => blocks.push(text.clone()),
            _ => {}
        }
    }
    blocks
}

/// The blocks before the first that contains `words`, and the rest.
#[track_caller]
pub fn split_before<'a>(blocks: &'a [String], words: &str) -> (&'a [String], &'a [String]) {
    let place = blocks.iter().position(|block| block.contains(words));
    blocks.split_at(place.unwrap_or_else(|| panic!("none of these commands has {words:?}: {blocks:#?}")))
}
