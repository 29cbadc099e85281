//! A session between two requests, as plain data that another process can go on from.

use std::mem;

use serde::{Deserialize, Serialize};

use super::login::Standing;
use super::{Context, Pause, Session};
use crate::protocol::{Parser, ParserState, Topics};
use crate::router::Leases;
use crate::server::dump::Progress;
use crate::server::guards::Guards;
use crate::store::Token;

/// Programs of different versions exchange this, so a field keeps its name and meaning.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Conversation {
    standing: Standing,
    bookmark: ParserState,
    #[serde(with = "serde_bytes")]
    input: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub output: Vec<u8>,
    is_finished: bool,
    is_unheard: bool,
    guards: Option<Box<Guards<Token>>>,
    routed_guards: Option<Box<Guards<Leases>>>,
    /// A router, which guards its own clients, or the pipeline.
    is_shared: bool,
    walk: Option<Box<Progress>>,
    watches: Option<u8>,
}

impl Conversation {
    /// Its connection will be closed once the output is sent.
    pub fn finish(&mut self) {
        *self = Self { output: mem::take(&mut self.output), is_finished: true, ..Self::default() };
    }
}

impl Session {
    /// From now on it only collects input and answers.
    pub fn halt(&mut self) {
        self.pause.get_or_insert(Pause::TurnUsed);
    }

    /// It must await no other core.
    pub fn into_conversation(mut self, context: &mut Context) -> Conversation {
        self.give_up_unread(context);
        let mut output = self.replies.take_ready(&mut context.buffers).unwrap_or_default();
        if let Some(subscription) = &self.subscription {
            subscription.take_lines(&mut output);
        }
        self.input.drain(..self.input_start);
        context.guard_budget.misses -= self.unfilled_misses();
        Conversation {
            standing: self.standing,
            bookmark: self.parser.state(),
            input: self.input,
            output,
            is_finished: self.pause == Some(Pause::Finished),
            is_unheard: self.unheard,
            guards: self.guards,
            routed_guards: self.routed_guards,
            is_shared: !self.may_guard,
            walk: self.walk.map(|walk| Box::new(walk.into_progress())),
            watches: self.subscription.map(|subscription| subscription.topics().0),
        }
    }

    /// For a new session. It goes on when it is next resumed.
    pub fn go_on_from(&mut self, mut conversation: Conversation, context: &mut Context) {
        match (self.standing, conversation.standing) {
            // Half a login would be stored as an item, and half a request is no login.
            (Standing::Anonymous, Standing::Outside { .. })
            | (Standing::Outside { .. }, Standing::Anonymous) => conversation.finish(),
            (_, standing) => self.standing = standing,
        }
        let (shared, id) = (context.executor.shared, context.executor.id);
        let settings = &shared.settings;
        self.parser = Parser::at(conversation.bookmark, settings.protocols, settings.item_limit);
        self.input = conversation.input;
        self.replies.tail(&mut context.buffers).extend(conversation.output);
        self.unheard = conversation.is_unheard;
        (self.guards, self.routed_guards) = (conversation.guards, conversation.routed_guards);
        context.guard_budget.misses += self.unfilled_misses();
        self.may_guard &= !conversation.is_shared;
        self.walk = conversation.walk.map(|progress| Box::new((*progress).into()));
        self.subscription =
            conversation.watches.and_then(|topics| shared.watchers.subscribe(Topics(topics), id));
        self.pause = Some(match conversation.watches {
            _ if self.subscription.is_some() => Pause::Watching,
            None if !conversation.is_finished => Pause::TurnUsed,
            _ => Pause::Finished,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_first_version_sends_is_still_understood() {
        let sent = serde_json::json!({
            "bookmark": { "InGet": { "leases": false, "with_cas": true, "touch": 60 } },
            "input": [1], "output": [2], "is_finished": true, "is_unheard": true, "watches": 3,
            "guards": { "newer": { "4": 5 }, "older": {}, "older_until": 6, "in_doubt_until": 7 },
            "walk": { "position": { "shard": 1, "reversed_hash": 8 }, "room": 9, "sizes": { "32": 1 } },
        });
        let conversation: Conversation = serde_json::from_value(sent.clone()).unwrap();
        let mut resent = serde_json::to_value(conversation).unwrap();
        resent["guards"].as_object_mut().unwrap().remove("newer_until");
        sent.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(&resent[name], value));
    }
}
