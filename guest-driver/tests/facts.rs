//! Claims about the headers, with the C compiler as the judge.

use std::io::Write;
use std::process::{Command, Stdio};

/// A C expression, and the value that Rust gives it.
pub type Fact = (String, u64);

macro_rules! constants {
    ($prefix:literal, $module:ident: $($name:ident)*) => {
        vec![$((format!("{}{}", $prefix, stringify!($name)), $module::$name as u64)),*]
    };
}

/// The pattern has no `..`, so a field added in Rust stops this from compiling.
macro_rules! layout {
    ($c:literal, $rust:ident: $($field:ident)*) => {{
        let _ = |$rust { $($field: _),* }: $rust| ();
        let mut facts: Vec<$crate::facts::Fact> = vec![(format!("sizeof(struct {})", $c), size_of::<$rust>() as u64)];
        $(
            let (name, offset) = (stringify!($field), std::mem::offset_of!($rust, $field));
            facts.push((format!("__builtin_offsetof(struct {}, {name})", $c), offset as u64));
        )*
        facts
    }};
}

pub(crate) use {constants, layout};

#[track_caller]
pub fn assert_in_c(facts: &[Fact]) {
    let mut compiler = Command::new("gcc")
        .args(["-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-xc", "-"])
        .args(["-include", "protocol.h"])
        .args(["-include", "include/nestedsgx_keys.h"])
        .current_dir(crate::driver_folder())
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut source = compiler.stdin.take().unwrap();
    for (expression, value) in facts {
        let claim = format!("{expression} == {value:#x}");
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    drop(source);
    assert!(compiler.wait().unwrap().success());
}
