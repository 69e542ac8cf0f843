//! What an outcome requires whether or not its caller is still there.

use std::sync::Arc;

use super::Queue;
use crate::ttl::Ttl;
use crate::wire::{Command, Mode, Op, Reply, Sent};

/// Journals a failed write, and tells a lease how to give itself back.
#[inline]
pub(super) fn attend_to(op: &mut Op, queue: &Arc<Queue>) {
    match &mut op.outcome {
        Some(Err(error)) if error.server().is_none() => {
            let error = error.clone();
            queue.ledger.fail(op, error);
        }
        Some(Ok(Reply::Found(found))) if found.claim.is_some() && op.sent != Sent::No => {
            let command = match op.command {
                Command::Delete => return,
                _ if found.is_placeholder() => Command::Discard(found.token),
                _ if found.stale => Command::Reoffer(found.token),
                // Storing the value again is the only way to undo a refresh claim.
                _ => Command::Store {
                    mode: Mode::Fill(found.token),
                    raw: found.raw.clone(),
                    exptime: found.ttl().unwrap_or(Ttl::secs(0)).exptime(),
                },
            };
            let (queue, give_back) = (queue.clone(), Op::new(op.key.clone(), command));
            if let Some(claim) = &mut found.claim {
                claim.give_back = Some(Box::new(move || queue.post(give_back)));
            }
        }
        _ => {}
    }
}
