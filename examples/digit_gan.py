"""A small GAN that generates digits. It trains on the train.npz that digits.py writes."""

import ckpttool as ckpt
from ckpttool import nn
from ckpttool.nn import ops

NOISE = 16


class Generator(nn.Module):
    def build(self) -> None:
        self.dense = nn.Dense(NOISE, 2 * 2 * 64)
        self.up1 = nn.Conv2DTranspose(64, 32, 3)
        self.up2 = nn.Conv2DTranspose(32, 16, 3)
        self.out = nn.Conv2D(16, 1, 3)

    def forward(self, noise: nn.Value) -> nn.Value:
        x = ops.reshape(ops.leaky_relu(self.dense(noise)), [-1, 2, 2, 64])
        return ops.sigmoid(self.out(ops.leaky_relu(self.up2(ops.leaky_relu(self.up1(x))))))


class Discriminator(nn.Module):
    def build(self) -> None:
        self.down1 = nn.Conv2D(1, 32, 3, strides=2)
        self.down2 = nn.Conv2D(32, 64, 3, strides=2)
        self.out = nn.Dense(2 * 2 * 64, 1)

    def forward(self, images: nn.Value) -> nn.Value:
        x = ops.leaky_relu(self.down2(ops.leaky_relu(self.down1(images))))
        return self.out(ops.reshape(x, [-1, 2 * 2 * 64]))[:, 0]


class DigitGan(ckpt.GanFamily):
    def build(self) -> None:
        self.inputs = {"image": (8, 8, 1)}
        self.discriminator = self.add(Discriminator(name="discriminator"))
        self.generator = self.add(Generator(name="generator"))
        d_opt, g_opt = self.add_gan_optimizers(
            self.discriminator,
            self.generator,
            d_trainer="adam",
            d_learn_rate=2e-3,
            d_beta1=0.5,
            g_trainer="adam",
            g_learn_rate=1e-3,
            g_beta1=0.5,
            decay_function="exponential",
            decay_steps=1000,
            clipped_gradients=5,
        )
        self.add_phase(d_opt, self.discriminator_objective)
        self.add_phase(g_opt, self.generator_objective)

    def draw(self, count: int, random: nn.Randomness) -> nn.Value:
        return self.generator(random.normal("noise", (count, NOISE)))

    def discriminator_objective(self, inputs: ckpt.Inputs, random: nn.Randomness) -> ckpt.Objective:
        real, fake = inputs["image"], self.draw(inputs["image"].shape[0], random)
        loss = ops.softplus(-self.discriminator(real)) + ops.softplus(self.discriminator(fake))
        return ckpt.Objective(loss, {"d": loss})

    def generator_objective(self, inputs: ckpt.Inputs, random: nn.Randomness) -> ckpt.Objective:
        loss = ops.softplus(-self.discriminator(self.draw(inputs["image"].shape[0], random)))
        return ckpt.Objective(loss, {"g": loss})

    def predict(self, inputs: ckpt.Inputs) -> dict[str, nn.Value]:
        """Return as many generated digits as there are images."""
        return {"digit": self.draw(inputs["image"].shape[0], nn.Randomness(0, 0))}

    def preview(self, inputs: ckpt.Inputs) -> nn.Value:
        """Return a grid of 8 × 8 generated digits. The noise is fixed, so that previews can be compared."""
        digits = ops.pad(self.draw(64, nn.Randomness(0, 0)), [[0, 0], [1, 1], [1, 1], [0, 0]])
        sheet = ops.reshape(ops.transpose(ops.reshape(digits, [8, 8, 10, 10]), [0, 2, 1, 3]), [80, 80, 1])
        return ops.repeat(ops.repeat(sheet, 4, 0), 4, 1)
