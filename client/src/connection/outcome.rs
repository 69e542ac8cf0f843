//! What an outcome requires whether or not its caller is still there.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Queue;
use crate::ttl::Ttl;
use crate::wire::{Command, Mode, Op, Reply, Sent};

/// Journals a failed write, and tells a lease how to give itself back.
#[inline]
pub(super) fn attend_to(op: &mut Op, queue: &Arc<Queue>) {
    queue.ledger.claim_failure(op);
    let Some(Ok(Reply::Found(found))) = &mut op.outcome else {
        return;
    };
    if (found.claim.is_none() && !found.stale) || op.sent == Sent::No {
        return;
    }
    let discard = Command::DeleteIf(found.token);
    // Giving an item back renews its CAS, which would lift a leftover above its floor.
    let may_be_leftover = found.token.cas <= queue.ledger.highest_floor.load(Ordering::Acquire);
    let command = match op.command {
        Command::GetAndDelete => return,
        // The touch has just prolonged a value that was invalidated.
        Command::Touch { .. } if found.stale => {
            return queue.post(Op::new(op.key.clone(), discard));
        }
        _ if found.claim.is_none() => return,
        _ if found.is_placeholder() || (found.stale && may_be_leftover) => discard,
        _ if found.stale => Command::InvalidateIf(found.token),
        _ if may_be_leftover => return,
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
