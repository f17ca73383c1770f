//! All calls into the C library's locales and into ICU.
//!
//! ICU is loaded at run time, so that pgscan runs without it and can use any of its versions.

#![expect(unsafe_code, reason = "only these libraries know their own sort orders")]

use std::cell::RefCell;
use std::cmp::Ordering;
use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use libc::locale_t;

unsafe extern "C" {
    fn strcoll_l(a: *const c_char, b: *const c_char, locale: locale_t) -> c_int;
    fn tolower_l(byte: c_int, locale: locale_t) -> c_int;
    fn towlower_l(character: u32, locale: locale_t) -> u32;
}

/// Returns the version of the C library, if it is glibc. A server records no other on Linux.
pub(super) fn libc_version() -> Option<String> {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: The function returns a static string that ends with a zero byte.
    return Some(unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) }.to_string_lossy().into());
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    None
}

/// A locale of the C library.
pub(super) struct Locale(locale_t);

// SAFETY: A locale belongs to no thread.
unsafe impl Send for Locale {}
// SAFETY: The functions that take a locale only read it.
unsafe impl Sync for Locale {}

impl Locale {
    /// Returns `None` if the locale is not installed.
    pub fn open(name: &CStr) -> Option<Self> {
        let parts = libc::LC_COLLATE_MASK | libc::LC_CTYPE_MASK;
        // SAFETY: The name ends with a zero byte, and a null base asks for a new locale.
        let locale = unsafe { libc::newlocale(parts, name.as_ptr(), ptr::null_mut()) };
        (!locale.is_null()).then(|| Self(locale))
    }

    #[inline]
    pub fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        thread_local!(static BOTH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        BOTH.with_borrow_mut(|both| {
            both.clear();
            [a, &[0], b, &[0]].into_iter().for_each(|part| both.extend_from_slice(part));
            let (a, b) = both.split_at(a.len() + 1);
            // SAFETY: Both strings end with a zero byte, and the locale is open.
            unsafe { strcoll_l(a.as_ptr().cast(), b.as_ptr().cast(), self.0) }.cmp(&0)
        })
    }

    pub fn lower_byte(&self, byte: u8) -> u8 {
        // SAFETY: The argument is in the range of an unsigned char, and the locale is open.
        unsafe { tolower_l(byte.into(), self.0) as u8 }
    }

    pub fn lower_char(&self, character: char) -> char {
        // SAFETY: The function accepts every code point, and the locale is open.
        char::from_u32(unsafe { towlower_l(character.into(), self.0) }).unwrap_or(character)
    }
}

impl Drop for Locale {
    fn drop(&mut self) {
        // SAFETY: The locale came from `newlocale`, and nothing uses it any more.
        unsafe { libc::freelocale(self.0) }
    }
}

#[cfg(feature = "icu")]
pub(super) use self::icu::{Icu, IcuCollator};

#[cfg(feature = "icu")]
mod icu {
    use std::cmp::Ordering;
    use std::ffi::{CStr, OsStr, c_char, c_void};
    use std::{mem, ptr, slice};

    use libloading::Library;

    const UCOL_DEFAULT: i32 = -1;
    const UCOL_TERTIARY: i32 = 2;
    const U_BUFFER_OVERFLOW_ERROR: i32 = 15;

    type Handle = *mut c_void;
    /// A `UErrorCode`. Positive values are errors, and negative ones are warnings.
    type Status<'a> = &'a mut i32;
    type Name = *const c_char;

    macro_rules! functions {
        ($($field:ident = $name:literal: fn($($parameter:ty),*) $(-> $result:ty)?;)*) => {
            /// The functions of one libicu. The library is never unloaded, so they stay valid.
            #[derive(Clone, Copy)]
            pub struct Icu { $($field: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)* }

            impl Icu {
                fn find(library: &Library, suffix: &str) -> Option<Self> {
                    // SAFETY: Each type is that of the function in ICU's stable C API.
                    Some(unsafe { Self { $($field: *library.get(format!("{}{suffix}", $name)).ok()?,)* } })
                }
            }
        };
    }

    functions! {
        open = "ucol_open": fn(Name, Status<'_>) -> Handle;
        open_rules = "ucol_openRules": fn(*const u16, i32, i32, i32, *mut c_void, Status<'_>) -> Handle;
        close = "ucol_close": fn(Handle);
        rules = "ucol_getRules": fn(Handle, &mut i32) -> *const u16;
        version = "ucol_getVersion": fn(Handle, &mut [u8; 4]);
        compare = "ucol_strcollUTF8": fn(Handle, *const u8, i32, *const u8, i32, Status<'_>) -> i32;
        sort_key = "ucol_getSortKey": fn(Handle, *const u16, i32, *mut u8, i32) -> i32;
        lower = "u_strToLower": fn(*mut u16, i32, *const u16, i32, Name, Status<'_>) -> i32;
        convert = "ucnv_convert": fn(Name, Name, *mut u8, i32, *const u8, i32, Status<'_>) -> i32;
    }

    /// A longer text is cut short. A negative length would make ICU look for a zero at the end.
    fn length<T>(text: &[T]) -> i32 {
        text.len().try_into().unwrap_or(i32::MAX)
    }

    /// Calls a function that fills a buffer and returns the length that it needs.
    fn fill<T: Copy + Default>(
        guess: usize,
        call: impl Fn(&mut [T], Status<'_>) -> i32,
    ) -> Option<Vec<T>> {
        let mut buffer = vec![T::default(); guess + 1];
        loop {
            let mut status = 0;
            let needed = usize::try_from(call(&mut buffer, &mut status)).ok()?;
            let did_fit = needed <= buffer.len();
            buffer.resize(needed, T::default());
            match status {
                ..=0 if did_fit => return Some(buffer),
                ..=0 | U_BUFFER_OVERFLOW_ERROR if !did_fit => {}
                _ => return None,
            }
        }
    }

    impl Icu {
        /// Loads a library for the rest of the process, with the functions whose names end in one of
        /// `suffixes`. Returns `None` if it lacks them.
        pub fn load(
            file: &OsStr,
            mut suffixes: impl Iterator<Item = String>,
        ) -> Result<Option<Self>, libloading::Error> {
            // SAFETY: Loading runs the library's own code. It is the machine's ICU, or a library that
            // the user has named as ICU. The files that are being read never choose it.
            let library = mem::ManuallyDrop::new(unsafe { Library::new(file) }?);
            Ok(suffixes.find_map(|suffix| Self::find(&library, &suffix)))
        }

        pub fn open(self, locale: &CStr) -> Option<IcuCollator> {
            // SAFETY: The name ends with a zero byte. A failure gives a null pointer.
            self.collator(unsafe { (self.open)(locale.as_ptr(), &mut 0) })
        }

        fn collator(self, handle: Handle) -> Option<IcuCollator> {
            (!handle.is_null()).then(|| IcuCollator { icu: self, handle })
        }

        pub fn lower(&self, text: &[u16], locale: &CStr) -> Option<Vec<u16>> {
            // SAFETY: Each pointer comes with the length of its slice.
            fill(text.len(), |out, status| unsafe {
                let (size, locale) = (length(out), locale.as_ptr());
                (self.lower)(out.as_mut_ptr(), size, text.as_ptr(), length(text), locale, status)
            })
        }

        pub fn convert(&self, text: &[u8], from: &CStr, to: &CStr) -> Option<Vec<u8>> {
            // SAFETY: Each pointer comes with the length of its slice, and the names end with zeros.
            fill(3 * text.len(), |out, status| unsafe {
                let (to, from, size) = (to.as_ptr(), from.as_ptr(), length(out));
                (self.convert)(
                    to,
                    from,
                    out.as_mut_ptr(),
                    size,
                    text.as_ptr(),
                    length(text),
                    status,
                )
            })
        }
    }

    pub struct IcuCollator {
        icu: Icu,
        handle: Handle,
    }

    // SAFETY: A collator belongs to no thread.
    unsafe impl Send for IcuCollator {}
    // SAFETY: Only functions that take a `const UCollator *` get it, and ICU lets threads share those.
    unsafe impl Sync for IcuCollator {}

    impl IcuCollator {
        /// Returns a collator with this one's rules and further ones, as `make_icu_collator` does.
        pub fn with_rules(&self, further: &str, rules_set_strength: bool) -> Option<Self> {
            let mut count = 0;
            // SAFETY: The collator is open, and owns the `count` units that it returns.
            let own = unsafe {
                let start = (self.icu.rules)(self.handle, &mut count);
                if count > 0 { slice::from_raw_parts(start, count as usize) } else { &[] }
            };
            let rules = Vec::from_iter(own.iter().copied().chain(further.encode_utf16()));
            let strength = if rules_set_strength { UCOL_DEFAULT } else { UCOL_TERTIARY };
            // SAFETY: The rules come with their length, and ICU copies them. The place for the
            // details of a syntax error may be null. A failure gives a null pointer.
            self.icu.collator(unsafe {
                let (start, count) = (rules.as_ptr(), length(&rules));
                (self.icu.open_rules)(start, count, UCOL_DEFAULT, strength, ptr::null_mut(), &mut 0)
            })
        }

        pub fn version(&self) -> [u8; 4] {
            let mut version = [0; 4];
            // SAFETY: The collator is open, and a `UVersionInfo` has four bytes.
            unsafe { (self.icu.version)(self.handle, &mut version) };
            version
        }

        /// Compares UTF-8. ICU takes an invalid sequence for the replacement character.
        #[inline]
        pub fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
            let compare = self.icu.compare;
            // SAFETY: The collator is open, and each pointer comes with the length of its slice.
            unsafe { compare(self.handle, a.as_ptr(), length(a), b.as_ptr(), length(b), &mut 0) }
                .cmp(&0)
        }

        pub fn sort_key(&self, text: &[u16]) -> Option<Vec<u8>> {
            // SAFETY: The collator is open, and each pointer comes with the length of its slice.
            let key = fill(2 * text.len() + 8, |out, _| unsafe {
                let size = length(out);
                (self.icu.sort_key)(
                    self.handle,
                    text.as_ptr(),
                    length(text),
                    out.as_mut_ptr(),
                    size,
                )
            });
            // A length of zero stands for a failure.
            key.filter(|it| !it.is_empty())
        }
    }

    impl Drop for IcuCollator {
        fn drop(&mut self) {
            // SAFETY: The collator is open, and nothing uses it any more.
            unsafe { (self.icu.close)(self.handle) }
        }
    }
}
