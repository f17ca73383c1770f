//! Reading at once what the kernel has cached, where a ring or a thread would only add to the cost.

use std::collections::VecDeque;
use std::io;

use super::{Completion, Request};

#[derive(Default)]
pub(super) struct Shortcut {
    /// The file system, the kernel or a sandbox does not allow it.
    pub is_refused: bool,
    done: VecDeque<Completion>,
    pub system_calls: u64,
}

impl Shortcut {
    /// Gives the request back unless some of it has been read. The rest then comes as a new one.
    pub fn attempt(&mut self, mut request: Request) -> Option<Request> {
        if self.is_refused
            || request.descriptor.is_direct()
            || request.descriptor.preference().is_some()
        {
            return Some(request);
        }
        self.system_calls += 1;
        match request.read_cached() {
            // Some kernels give 0 before the end, so only a read that may wait can find that.
            Ok(0) => {}
            Err(error) => self.is_refused = error.kind() != io::ErrorKind::WouldBlock,
            result => {
                self.done.push_back(Completion { request, result });
                return None;
            }
        }
        Some(request)
    }

    pub fn reap(&mut self) -> Option<Completion> {
        self.done.pop_front()
    }
}
