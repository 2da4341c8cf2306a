//! Boolean flags in Go's style: `--flag` or `--flag=false`.

use clap::Arg;

use super::parse;

pub trait GoSwitch {
    fn go_switch(self) -> Self;
}

impl GoSwitch for Arg {
    fn go_switch(self) -> Self {
        let optional = self.num_args(0..=1).require_equals(true).default_missing_value("true");
        optional.value_name("BOOL").value_parser(parse::boolean)
    }
}
