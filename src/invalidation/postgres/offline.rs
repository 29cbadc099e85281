//! The messages of `pgoutput` with no server.

use bytes::Buf;

use super::changes::{Changes, Decoding, TemplateDecoding};
use crate::invalidation::error::FollowError;
use crate::invalidation::source::samples::{list_deletes, sample_config, sample_syntaxes};

/// Those between a transaction's begin and its commit. Every template is of the relation 1.
pub fn read_pgoutput(messages: &[&[u8]]) -> Result<Vec<String>, FollowError> {
    let (config, mut changes, mut deleted) = (sample_config(), Changes::default(), Vec::new());
    let mut decoding = Decoding::default();
    for (index, syntaxes) in sample_syntaxes().into_iter().enumerate() {
        let template = config.templates[index].for_table("t");
        if config.templates[index].is_wildcard() {
            decoding.wildcards.push((index, vec!["app".into()]));
        }
        let target = TemplateDecoding { index, template, syntaxes, has_old_values: true };
        decoding.add([1].into_iter(), target);
    }
    for mut message in messages.iter().copied() {
        changes.on_message(message.try_get_u8()?, message, &config, &decoding)?;
    }
    list_deletes(changes.keys, &mut deleted);
    Ok(deleted)
}
