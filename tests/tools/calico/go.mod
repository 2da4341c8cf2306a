// Builds Felix from Calico 3.31.0, whose tags are not Go versions.
module tools

go 1.24.9

require github.com/projectcalico/calico v0.0.0-20251021213802-b1f3c43f8437

// Calico names these by their folders in its repository.
replace (
	github.com/projectcalico/api => github.com/projectcalico/api v0.0.0-20251022175904-f2ab03771208
	github.com/projectcalico/calico/lib/httpmachinery => github.com/projectcalico/calico/lib/httpmachinery v0.0.0-20251021213802-b1f3c43f8437
	github.com/projectcalico/calico/lib/std => github.com/projectcalico/calico/lib/std v0.0.0-20251021213802-b1f3c43f8437
)
