//! Reads as tasks on the current tokio-uring runtime.
//!
//! Each read is a task that owns its buffers, so it goes on whether or not the stream is polled,
//! and dropping the stream or a future of it takes nothing away from the kernel.

use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::{io, mem};

use tokio::sync::mpsc;
use tokio_uring::buf::BoundedBuf;
use tokio_uring::fs::File;

use super::mailbox::Mailbox;
use super::{Completion, Method, Request, Ticket};
use crate::Descriptor;

pub(crate) struct TokioUringMethod {
    requests: mpsc::UnboundedSender<Errand>,
    mailbox: Arc<Mailbox>,
}

impl TokioUringMethod {
    /// Panics outside a tokio-uring runtime.
    pub fn start() -> Self {
        let (requests, errands) = mpsc::unbounded_channel();
        tokio_uring::spawn(dispatch(errands));
        Self { requests, mailbox: Arc::default() }
    }
}

impl Method for TokioUringMethod {
    fn submit(&mut self, request: Request) {
        let mailbox = Arc::clone(&self.mailbox);
        // If the runtime is gone the errand is dropped, and reports that.
        let _ = self.requests.send(Errand { request: Some(request), result: None, mailbox });
    }

    fn reap(&mut self, waker: Option<&Waker>) -> Option<Completion> {
        self.mailbox.take(waker)
    }

    fn wait(&mut self, _: Ticket) -> io::Result<(Completion, bool)> {
        Err(io::Error::other("tokio-uring cannot be waited for by blocking"))
    }

    fn system_calls(&self) -> u64 {
        0
    }
}

impl Drop for TokioUringMethod {
    fn drop(&mut self) {
        self.mailbox.close();
    }
}

/// Posts its completion when dropped, so that none is lost when the runtime shuts down.
struct Errand {
    request: Option<Request>,
    result: Option<io::Result<usize>>,
    mailbox: Arc<Mailbox>,
}

impl Drop for Errand {
    fn drop(&mut self) {
        let stopped = || Err(io::Error::other("the tokio-uring runtime has shut down"));
        if let Some(request) = self.request.take() {
            let result = self.result.take().unwrap_or_else(stopped);
            self.mailbox.post(Completion { request, result });
        }
    }
}

async fn dispatch(mut errands: mpsc::UnboundedReceiver<Errand>) {
    // tokio-uring wants to own its descriptor, so it gets a duplicate.
    let mut last: Option<(Descriptor, Rc<File>)> = None;
    while let Some(mut errand) = errands.recv().await {
        let Some(Request { descriptor, .. }) = &errand.request else { continue };
        let file = match &last {
            Some((known, file)) if known.same_as(descriptor) => Rc::clone(file),
            _ => match descriptor.file().try_clone() {
                Ok(duplicate) => {
                    let file = Rc::new(File::from_std(duplicate));
                    last = Some((descriptor.clone(), Rc::clone(&file)));
                    file
                }
                Err(error) => {
                    errand.result = Some(Err(error));
                    continue;
                }
            },
        };
        tokio_uring::spawn(async move {
            if let Some(request) = &mut errand.request {
                errand.result = Some(read(&file, request).await);
            }
            drop(errand);
        });
    }
}

async fn read(file: &File, request: &mut Request) -> io::Result<usize> {
    let position = request.position();
    let (window, buffers) = (&request.window, &mut request.target.buffers);
    let each = buffers[0].len();
    if buffers.len() > 1 && window.len() == each * buffers.len() {
        // `readv_at` fills only spare capacity, and would take a full buffer for end of file.
        buffers.iter_mut().for_each(|buffer| buffer.clear());
        let result;
        (result, *buffers) = file.readv_at(mem::take(buffers), position).await;
        buffers.iter_mut().for_each(|buffer| buffer.resize(each, 0));
        return result;
    }
    // A part of several buffers is read one buffer at a time, which counts as a short read.
    let (index, start) = (window.start / each, window.start % each);
    let end = each.min(start + window.len());
    let (result, slice) =
        file.read_at(mem::take(&mut buffers[index]).slice(start..end), position).await;
    buffers[index] = slice.into_inner();
    result
}
